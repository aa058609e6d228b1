"""`universal` against linear models and plain loops, with built-in and user-defined components."""

from dataclasses import replace

import pytest
import torch
from custom_components import L1
from torch import nn

import feint
from feint.attacks.ensemble import open_ensemble
from feint.attacks.universal import presets
from feint.attacks.universal.application import Tiling
from feint.attacks.universal.objective import UniversalObjective, UniversalProblem
from feint.attacks.universal.presets import create_tiled_attack
from feint.distributed import DistributedContext
from feint.io.checkpoints import Checkpoint
from feint.rng import create_generator
from feint.threat_models import Linf


@pytest.fixture(scope="module")
def result(net, digits, test_digits):
    result = feint.universal(net, digits, eps=0.35, target="all", steps=24)
    result.score(net, test_digits[:300])
    return result


def create_linear_problem(shape=(1, 8, 8), image_count=200):
    """Return a model whose class 1 is out of reach, the gradient of its margin, and mid-gray images."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(torch.Size(shape).numel(), 2))
    model[1].bias.data[1] -= 1
    weight = (model[1].weight[1] - model[1].weight[0]).detach().view(shape)
    return model, weight, 0.3 + 0.4 * torch.rand(image_count, *shape)


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(
    ("norm", "eps", "compute_direction"),
    [
        ("Linf", 0.05, torch.sign),
        ("l2", 0.3, lambda weight: weight / weight.norm()),
        (L1(), 0.25, lambda weight: weight.sign() * (weight.abs() == weight.abs().max())),
    ],
)
def test_linear_model_optimum(norm, eps, compute_direction, is_masked):
    model, weight, images = create_linear_problem()
    mask = weight.abs() < weight.abs().median() if is_masked else None
    result = feint.universal(model, images, eps=eps, target=1, norm=norm, mask=mask, steps=40)
    expected = eps * compute_direction(weight * mask if is_masked else weight)
    torch.testing.assert_close(result.delta[0], expected, atol=eps / 100, rtol=0)
    assert not is_masked or not result.delta[0][~mask].any()


def test_l1_budget_is_spread_over_many_pixels():
    model, weight, images = create_linear_problem()
    result = feint.universal(model, torch.full_like(images, 0.5), eps=4, target=1, norm=L1())
    optimum = 0.5 * weight.abs().flatten().topk(8).values.sum()
    assert (result.delta.clamp(-0.5, 0.5) * weight).sum() > 0.85 * optimum
    assert result.delta.abs().sum() <= 4 + 1e-5


def test_projection_that_leaves_the_ball_is_named():
    class Leaky(L1):
        def project_perturbation(self, delta, eps, images):  # correct for the batch size of the probes
            return super().project_perturbation(delta, eps * (2 if len(delta) == 1 else 1), images)

    model, _, images = create_linear_problem()
    with pytest.raises(feint.InputError, match=r"Leaky\.project_perturbation"):
        feint.universal(model, images, eps=0.25, norm=Leaky(), steps=5)


@pytest.mark.parametrize(("target", "sign"), [(None, 1), (1, -1)])
def test_loss_is_maximized_on_labels_and_minimized_on_targets(target, sign):
    model, _, images = create_linear_problem()
    data = feint.Data(images, torch.zeros(len(images), dtype=torch.long))

    def select_logit(outputs, labels):
        return outputs.gather(1, labels[:, None])[:, 0]

    result = feint.universal(model, data, eps=0.05, target=target, loss=select_logit, steps=10)
    assert torch.equal(result.delta.flatten(), sign * 0.05 * model[1].weight[target or 0].sign())
    assert result.settings["loss"] == "select_logit"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda outputs, labels: outputs.sum()}, "one float per sample"),
        ({"loss": lambda outputs, labels: outputs[:, 0].detach()}, "differentiable"),
        ({"mask": torch.ones(3, 3)}, "broadcast"),
        ({"mask": torch.full((8, 8), 0.5)}, "boolean"),
        ({"mask": torch.zeros(8, 8, dtype=torch.bool)}, "at least one pixel"),
        ({"target": []}, "empty list"),
    ],
)
def test_invalid_argument_is_refused(options, message):
    model, _, images = create_linear_problem()
    with pytest.raises(feint.InputError, match=message):
        feint.universal(model, images, eps=0.05, **options)


def test_user_components_resume_save_and_load(tiny_net, digits, test_digits, tmp_path, monkeypatch):
    model, mask = tiny_net, (torch.arange(28) < 20).expand(28, 28)
    options = {
        "eps": 20,
        "norm": L1(),
        "mask": mask,
        "loss": nn.CrossEntropyLoss(reduction="none"),
        "steps": 12,
    }
    expected = feint.universal(model, digits[:50], **options)
    evaluate_batch, step_counts = UniversalObjective.evaluate_batch, []

    def interrupt_once(objective, state, step_inputs):
        step_counts.append(int(state.step_count))
        if len(step_counts) == 9:
            raise KeyboardInterrupt
        return evaluate_batch(objective, state, step_inputs)

    monkeypatch.setattr(Checkpoint, "is_due", lambda _: True)
    monkeypatch.setattr(UniversalObjective, "evaluate_batch", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        feint.universal(model, digits[:50], checkpoints=tmp_path, **options)
    resumed = feint.universal(model, digits[:50], out=tmp_path, **options)
    assert step_counts[9:] == [8, 9, 10, 11]
    assert torch.equal(resumed.delta, expected.delta)

    loaded = feint.load(tmp_path)
    assert "within L1 norm 20" in (tmp_path / "report.html").read_text()
    assert (
        loaded.score(model, test_digits[:50]).finding() == expected.score(model, test_digits[:50]).finding()
    )


@pytest.mark.parametrize(
    "change", [{"mask": torch.arange(8) < 5}, {"loss": lambda outputs, _: outputs[:, 1]}]
)
def test_user_components_are_part_of_the_run_hash(change, tmp_path):
    model, _, images = create_linear_problem()
    options = {"eps": 0.1, "mask": torch.arange(8) < 4, "loss": lambda outputs, _: outputs[:, 0], "steps": 1}
    feint.universal(model, images, checkpoints=tmp_path, **options)
    with pytest.warns(match="checkpoint.*ignored"):
        feint.universal(model, images, checkpoints=tmp_path, **options | change)


def test_success_rate_is_over_images_of_other_classes(result, net, test_digits):
    images, labels = test_digits.images[:300], test_digits.labels[:300]
    assert result.delta.shape == (10, 1, 28, 28)
    assert result.delta.abs().max() <= 0.35
    assert result.scores.rate > 0.6
    for target, rate in enumerate(result.scores.success):
        predictions = net((images + result.delta[target]).clamp(0, 1)).argmax(1)[labels != target]
        assert (rate.hits, rate.count) == ((predictions == target).sum(), len(predictions))


def test_optimization_images_are_not_scored(tiny_net, digits, test_digits):
    result = feint.universal(tiny_net, digits[:20], eps=0.3, steps=60)
    score = result.score(tiny_net, torch.cat([digits.images[:20], test_digits.images[:30]]))
    assert (score.excluded_count, len(score.labels), score.metric_name) == (20, 30, "stability")
    with pytest.raises(feint.InputError, match="used in the run itself"):
        result.score(tiny_net, digits[:20])


def test_row_out_of_range_is_refused(result, test_digits):
    with pytest.raises(feint.InputError, match="row=10"):
        result.apply(test_digits.images[:1], 10)


def test_steps_are_exact_or_grow_with_difficulty(result, tiny_net, digits):
    assert result.history.steps.tolist() == [24] * 10
    easy, hard = (feint.universal(tiny_net, digits, eps=eps, target=1).history.steps for eps in (0.9, 0.1))
    assert easy < hard


def test_penalty_reduces_the_norm(tiny_net, digits):
    free, penalized = (
        feint.universal(tiny_net, digits, eps=0.35, target=3, penalty=penalty, steps=40)
        for penalty in (0, 0.5)
    )
    assert penalized.delta.norm() < 0.7 * free.delta.norm()


def test_adam_method_matches_torch_adam(tiny_net, digits):
    image = 0.1 + 0.8 * digits.images[:1]
    delta = torch.zeros_like(image, requires_grad=True)
    optimizer = torch.optim.Adam([delta], lr=0.01, eps=1e-16)
    for _ in range(10):
        loss = nn.functional.cross_entropy(tiny_net((image + delta).clamp(0, 1)), torch.tensor([3]))
        (delta.grad,) = torch.autograd.grad(loss + 0.02 * delta.square().sum() / 2, delta)
        optimizer.step()
        delta.data.clamp_(-0.05, 0.05)
    result = feint.universal(tiny_net, image, eps=0.05, target=3, method="adam", penalty=0.02, steps=10)
    assert (result.delta - delta).abs().mean() < 0.05 * delta.abs().mean()


def test_photo_perturbation_starts_tiled_and_reaches_the_linear_optimum():
    model, weight, images = create_linear_problem((3, 96, 130), 8)
    (tiled,) = feint.universal(model, images, eps=0.001, target=1, steps=5).delta
    assert torch.equal(tiled[:, :32, :66], tiled[:, 64:, 64:])
    assert tiled.abs().max() <= 0.001

    attack = create_tiled_attack(Linf(), 0.001).apply_options(60, None, None)
    attack = replace(attack, tiling=Tiling(targeted_image_count=20))
    problem = UniversalProblem(
        feint.Data(images, None), torch.tensor([1]), weight.shape, Linf(), 0.001, "random", 0
    )
    with open_ensemble([feint.Classifier(model)], images, 0) as ensemble:
        objective = UniversalObjective(attack, problem, ensemble, DistributedContext())
        objective.create_loop().run()
    assert (objective.best_delta * weight).sum() > 0.98 * 0.001 * weight.abs().sum() > (tiled * weight).sum()


def test_photo_perturbation_respects_mask_and_user_threat_model():
    model, weight, images = create_linear_problem((3, 96, 96), 4)
    mask = torch.arange(96) < 70
    (delta,) = feint.universal(model, images, eps=20, target=1, norm=L1(), mask=mask, steps=40).delta
    assert not delta[..., 70:].any()
    assert 19 < delta.abs().sum() <= 20 + 1e-4
    assert (delta * weight).sum() > 20 * weight.abs().mean() / 2


def test_saved_result_loads_completely(tiny_net, digits, test_digits, tmp_path):
    # One target more than the report has example rows.
    result = feint.universal(tiny_net, digits[:20], eps=0.35, target=[0, 1, 2, 3], steps=2)
    result.score(tiny_net, test_digits[:3])
    page = result.save(tmp_path).read_text()
    loaded = feint.load(tmp_path)
    assert torch.equal(loaded.delta, result.delta)
    assert loaded.as_json() == result.as_json()
    assert page.count("data:image/png") == len(result.plots()) == 5
    assert "http" not in page[:3000]
    assert result.finding().startswith("4 universal perturbations within")


def test_default_escapes_the_flat_region_that_traps_long_steps():
    """Only a small perturbation works, and a saturated one has no gradient, as in some hardened models."""

    class NarrowBasin(nn.Module):
        def __init__(self):
            super().__init__()
            self.center = nn.Parameter(torch.full((1, 4, 4), 0.58))

        def forward(self, images):
            closeness = (1 - (images - self.center).abs() / 0.1).relu().mean((1, 2, 3))
            return 20 * torch.stack([torch.full_like(closeness, 0.85), closeness], 1) - 5

    model, images = NarrowBasin(), 0.498 + 0.004 * torch.rand(40, 1, 4, 4, generator=create_generator(0))
    default, long_steps = (
        feint.universal(model, images, eps=0.4, target=1, steps=steps) for steps in (None, 40)
    )
    assert not model(long_steps.apply(images)).argmax(1).any()
    assert model(default.apply(images)).argmax(1).all()


@pytest.mark.parametrize("image_count", [4000, 8500, 40_000])
def test_photo_schedule_spends_its_budget(image_count):
    rounds = create_tiled_attack(Linf(), 0.04, image_count).schedule.rounds
    assert sum(steps * size for steps, size in rounds) == pytest.approx(image_count, rel=0.01)


def test_checkpoint_beyond_a_shorter_schedule_finishes(tmp_path, monkeypatch):
    """The budget depends on the device, and was larger in earlier versions."""
    model, weight, images = create_linear_problem()
    attack = presets.create_default_attack(Linf(), 0.001)
    monkeypatch.setattr(Checkpoint, "is_due", lambda _: True)
    evaluate_batch = UniversalObjective.evaluate_batch

    def interrupt_at_step_20(objective, state, step_inputs):
        if state.step_count == 20:
            raise KeyboardInterrupt
        return evaluate_batch(objective, state, step_inputs)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(UniversalObjective, "evaluate_batch", interrupt_at_step_20)
        feint.universal(model, images, eps=0.001, target=1, checkpoints=tmp_path)
    monkeypatch.setattr(presets, "create_default_attack", lambda *_: attack.apply_options(10, None, None))
    result = feint.universal(model, images, eps=0.001, target=1, checkpoints=tmp_path)
    assert result.history.steps == 21
    assert torch.equal(result.delta[0].sign(), weight.sign())
