"""`method="autoattack"` and its FAB stage, against a linear model's exact optimum."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import feint
from feint.attacks.square import StandardBumpProposals
from feint.evaluation.audit import api, job
from feint.evaluation.audit.fab_stage import FabStage, step_to_hyperplane
from feint.evaluation.audit.schedule import STANDARD_STAGES
from feint.threat_models import L2


@given(st.integers(0, 1000), st.booleans(), st.floats(-4, 4))
def test_the_step_is_the_shortest_to_the_hyperplane(seed, is_elementwise, value):
    generator = torch.Generator().manual_seed(seed)
    images, gradient = (
        torch.rand(1, 1, 6, 6, generator=generator),
        torch.randn(1, 1, 6, 6, generator=generator),
    )
    step = step_to_hyperplane(images, gradient, torch.tensor([value]), is_elementwise)
    assert (images + step - 0.5).abs().max() <= 0.5 + 1e-6
    assert float((gradient * step).sum()) == pytest.approx(-value, abs=1e-4)
    # Optimality: every pixel that is not at a bound has the same multiplier.
    is_free = (images + step - 0.5).abs() < 0.5 - 1e-6
    multipliers = (step / (gradient.sign() if is_elementwise else gradient))[is_free]
    assert multipliers.max() - multipliers.min() < 1e-4


@pytest.fixture
def linear_problem(monkeypatch):
    monkeypatch.setattr(job, "_plan_certification", lambda *_: (None, [], None))
    torch.manual_seed(0)
    net, images = nn.Sequential(nn.Flatten(), nn.Linear(36, 5)), 0.3 + 0.4 * torch.rand(20, 1, 6, 6)
    logits, weights = net(images).detach(), net[1].weight.detach()
    labels = logits.argmax(1)
    gaps, slopes = logits.amax(1, keepdim=True) - logits, weights - weights[labels, None]
    distances = {
        norm: (gaps / slopes.norm(order, dim=2)).nan_to_num(9).amin(1)
        for norm, order in (("linf", 1), ("l2", 2))
    }
    return net, (images, labels), distances


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", ["APGD-T", "FAB-T"])
def test_each_targeted_stage_alone_is_exact_on_a_linear_model(name, norm, linear_problem, monkeypatch):
    net, data, distances = linear_problem
    (stage,) = (stage for stage in STANDARD_STAGES if stage.name == name)
    monkeypatch.setattr(api, "STANDARD_STAGES", (replace(stage, attack=replace(stage.attack, steps=30)),))
    eps = float(distances[norm].median())
    result = feint.audit(net, data, eps=eps, norm=norm, method="autoattack")
    assert result.broken[distances[norm] < eps / FabStage.overshoot - 1e-4].all()
    assert not result.broken[distances[norm] > eps * 1.0001].any()


def test_every_stage_gets_every_unbroken_image(linear_problem, monkeypatch):
    net, data, distances = linear_problem
    shortened = [
        replace(
            stage, attack=replace(stage.attack, **{"query_count" if "Square" in stage.name else "steps": 8})
        )
        for stage in STANDARD_STAGES
    ]
    monkeypatch.setattr(api, "STANDARD_STAGES", tuple(shortened))
    result = feint.audit(net, data, eps=float(distances["linf"].median()), method="autoattack")
    assert [row.stage for row in result.work[:4]] == ["APGD-CE", "APGD-T", "FAB-T", "Square Attack"]
    assert result.work[3].images == result.robust.sum() > 0
    assert result.settings["method"] == "autoattack"


def test_what_the_standard_does_not_cover_is_refused(linear_problem):
    net, data, _ = linear_problem
    with pytest.raises(feint.InputError, match='requires norm="linf"'):
        feint.audit(net, data, eps=1, norm="l1", method="autoattack")
    with pytest.raises(feint.InputError, match="random model"):
        feint.audit(lambda images: net(images + torch.randn_like(images)), data, eps=0.1, method="autoattack")


@pytest.mark.parametrize("side", [3, 5, 9])
def test_square_bumps_have_the_published_profile(side):
    """At distance d from its peak, a bump is the sum of 1/k² for k from d + 1 to side // 2 + 1."""
    proposals = StandardBumpProposals(
        torch.zeros(1, 1, side, side), 1.0, torch.Generator().manual_seed(0), L2()
    )
    bumps = proposals._sample_bumps(1, side)[0]
    expected = torch.tensor([k**-2.0 for k in range(side // 2 + 1, 0, -1)]).cumsum(0)
    torch.testing.assert_close(bumps.abs().unique(), expected, atol=0.05, rtol=0)
    assert (bumps == bumps.max()).sum() == (bumps == bumps.min()).sum() == 1
