"""The teaching notebooks run at a small size, draw their plots, and show what their text says."""

import copy
import json
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch

import feint

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_notebook(monkeypatch):
    """Run the code cells in order, with `parameters` replacing those of the cell that is tagged so."""
    figures = []

    def show_figures():
        figures.extend(map(plt.figure, plt.get_fignums()))
        plt.close("all")

    def run(name, **parameters):
        namespace = {}
        for cell in json.loads((EXAMPLES / name).read_text(encoding="utf-8"))["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), namespace)
            if "parameters" in cell["metadata"].get("tags", ()):
                assert parameters.keys() <= namespace.keys()
                namespace |= parameters
        return namespace, figures

    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", show_figures)
    with torch.random.fork_rng():
        yield run


def test_universal_notebook(run_notebook, tiny_net, digits, test_digits, monkeypatch):
    monkeypatch.setattr(feint, "load_model", lambda _: copy.deepcopy(tiny_net))
    monkeypatch.setattr(feint, "load_data", lambda name: test_digits if "test" in name else digits[:200])
    steps = {"TRAINING_STEPS": 1, "ATTACK_STEPS": 12, "DEFENSE_STEPS": 30, "HARDENING_STEPS": 2}
    values, figures = run_notebook("universal_perturbations.ipynb", TEST_COUNT=60, **steps)
    compute_success_rate, delta = values["compute_success_rate"], values["delta"]
    assert len(figures) == 3
    assert delta.abs().max() <= values["EPS"]
    assert compute_success_rate(values["model"], delta, 3) > 0.5
    assert compute_success_rate(values["retrained"], delta, 3) < 0.25
    old, new = (
        values["retrained"]((values["test"].images + one).clamp(0, 1)).log_softmax(1)[:, 3].mean()
        for one in (delta, values["new_delta"])
    )
    assert new > old


def test_rotation_notebook(run_notebook, photo_model, tmp_path):
    feint.save_model(photo_model, tmp_path)
    sizes = {"PLAIN_STEPS": 3, "EOT_STEPS": 10, "ANGLE_COUNT": 3, "VIEW_COUNT": 2}
    values, figures = run_notebook("rotation_and_scaling.ipynb", MODEL=str(tmp_path), EPS=0.25, **sizes)
    assert len(figures) == 3
    assert values["robust_losses"][-1] < values["robust_losses"][0]
    assert (values["robust"] - values["image"]).abs().max() <= 0.25 + 1e-6
    assert photo_model(values["transform_with_pillow"](values["robust"], 30)[None]).argmax() == 1
