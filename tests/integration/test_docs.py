"""The documentation's snippets run, its links resolve, and the public API is documented."""

import functools
import inspect
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import feint
from feint.data.sources import SAMPLES
from feint.io.pixels import convert_to_image
from feint.reporting import page

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
CLASS_NAMES = ["tabby", "goldfish", "daisy", "toaster", *"abcdef"]
OPTION_OVERRIDES = {name: {"steps": 2} for name in ("attack", "train", "harden", "universal", "patch")}
OPTION_OVERRIDES |= {"compare": {"steps": 1, "restarts": 1, "per_image": 1}, "query": {"budget": 8}}
OPTION_OVERRIDES |= {"audit": {"eps": 0.5}}  # no image is robust, so the long stages are skipped
SKIPPED_PROGRAMS = ("make", "pip", "python")
NETWORK_SOURCE = "from torch import nn\nbuild = lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10))"
PUBLIC_FUNCTIONS = [name for name in feint.__all__ if inspect.isfunction(getattr(feint, name))]


def extract_snippets(file):
    text = file.read_text()
    if file.suffix == ".ipynb":
        cells = [cell["source"] for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
        return [("python", "\n".join(map("".join, cells)))]
    return re.findall(r"^```(python|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.fixture
def namespace(tiny_net, digits, tmp_path, monkeypatch):
    """Create the files and variables that snippets assume, with a small model and few steps per job."""
    preprocessing = feint.Preprocessing((28, 28), channels=1)
    model = feint.Classifier(tiny_net, classes=CLASS_NAMES, preprocessing=preprocessing)
    monkeypatch.chdir(tmp_path)
    shutil.copy(SAMPLES / "cat.jpg", "cat.jpg")
    for index, (image, label) in enumerate(zip(digits.pixels[:24], digits.labels[:24].tolist(), strict=True)):
        class_directory = Path("photos", ("train", "test")[index % 2], str(label))
        class_directory.mkdir(parents=True, exist_ok=True)
        convert_to_image(image).save(class_directory / f"{index}.png")
    for name in ("mnist", "my-photographs"):
        shutil.copytree("photos", name)
    Path("net.py").write_text(NETWORK_SOURCE)
    networks = torch.nn.ModuleDict(
        {name: runpy.run_path("net.py")["build"]() for name in ("model", "teacher")}
    )
    torch.save({"state_dict": networks.state_dict()}, "last.ckpt")

    def run_job(job, overrides, *arguments, **options):
        is_custom_attack = not isinstance(options.get("method") or "", str)  # it refuses `steps`
        return job(*arguments, **options | ({} if is_custom_attack else overrides))

    def load_stand_in_model(source, **options):
        return load_model(source, **options) if source.startswith("net.py") else model

    load_model, load_data = feint.load_model, feint.load_data
    for name, overrides in OPTION_OVERRIDES.items():
        monkeypatch.setattr(feint, name, functools.partial(run_job, getattr(feint, name), overrides))
    monkeypatch.setattr(
        feint, "load_data", lambda *arguments, **options: load_data(*arguments, **options)[:12]
    )
    monkeypatch.setattr(feint, "load_model", load_stand_in_model)
    monkeypatch.setitem(feint.AttackResult.score.__kwdefaults__, "views", 2)
    monkeypatch.setattr(page, "render", lambda _: "")
    return dict.fromkeys(("model", "predict", "first", "second", "other"), model) | {
        "feint": feint,
        "torch": torch,
        "net": tiny_net,
        "MEAN": [0.1],
        "STD": [0.9],
        "NAMES": CLASS_NAMES,
        "train": digits[:12],
        "test": digits[12:24],
        "files": ["cat.jpg"],
        "images": digits[:2].images,
        "labels": digits.labels[:2],
    }


@pytest.mark.parametrize(
    "file", list(filter(extract_snippets, [*PAGES, ROOT / "examples/demo.ipynb"])), ids=lambda file: file.name
)
def test_snippets_run(file, namespace, cli):
    for language, code in extract_snippets(file):
        if language == "python":
            exec(code, dict(namespace))
            continue
        for line in code.replace("\\\n", "").splitlines():
            words = shlex.split(line, comments=True)
            if words and words[0] not in SKIPPED_PROGRAMS:
                exit_code, _, stderr = cli(*words[words.index("feint") + 1 :])
                assert exit_code in (0, 1), f"{line}: {stderr}"


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.name)
def test_links_resolve_in_the_repository(file):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", file.read_text()):
        target = file.parent / path if path else file
        assert target.exists(), path
        if anchor and target.name != "api.md":  # the site's build checks generated anchors
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", text.lower().replace(" ", "-")) for text in headings]


def test_tutorial_attack_is_short_and_reaches_the_optimum_of_a_linear_model(namespace):
    [(_, code)] = extract_snippets(ROOT / "docs/tutorial.md")
    assert len(code.splitlines()) < 40
    exec(code, namespace)

    torch.manual_seed(0)
    linear, images, eps = torch.nn.Linear(16, 2), 0.2 + 0.6 * torch.rand(40, 1, 4, 4), 0.05
    weights = (linear.weight[1] - linear.weight[0]).detach()
    linear.bias.data = torch.tensor([float(weights.sum()) / 2, 0])
    expected = ((images.flatten(1) - 0.5) @ weights).abs() < eps * weights.abs().sum()
    assert 0 < expected.sum() < len(images)
    model = torch.nn.Sequential(torch.nn.Flatten(), linear)
    result = feint.attack(model, images, eps=eps, method=namespace["MomentumAttack"](), quantize=False)
    assert torch.equal(result.success, expected)


def test_api_page_lists_every_public_name():
    listed_names = re.findall(r"^::: feint\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed_names) == sorted(feint.__all__)


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_public_function_documents_arguments_result_and_errors(name):
    function = getattr(feint, name)
    signature = inspect.signature(function)
    sections = dict(re.findall(r"^(\w+):\n((?: {4}.*\n?)+)", inspect.getdoc(function), re.MULTILINE))
    documented_parameters = re.findall(r"^ {4}\**(\w+):", sections.get("Args", ""), re.MULTILINE)
    assert sorted(documented_parameters) == sorted(signature.parameters)
    if signature.parameters:
        assert "Raises" in sections
    if signature.parameters and signature.return_annotation not in (None, "None"):
        assert "Returns" in sections
