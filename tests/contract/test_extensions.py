"""The extension points of `attack`, against the exact optimum of a linear model."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from custom_components import L1, LogitAbove, TextbookPGD
from PIL import Image
from torch import nn

import feint
from feint.attacks.gradient_attack import create_default_attack
from feint.attacks.per_image import api as per_image
from feint.optimizers import APGD, Adam, HybridDescent, SteepestDescent
from feint.schedules import InverseSqrtSchedule
from feint.threat_models import Linf

GENERATOR = torch.Generator().manual_seed(0)
COUNT, SHAPE = 12, (3, 4, 4)
WEIGHT = torch.randn(2, 48, generator=GENERATOR)
WEIGHT -= WEIGHT.mean(1, keepdim=True)
# 8-bit, and so far inside [0, 1] that the pixel range never binds.
IMAGES = torch.randint(118, 138, (COUNT, *SHAPE), generator=GENERATOR) / 255
MASK = torch.rand(COUNT, 1, 4, 4, generator=GENERATOR) < 0.5
MODEL = nn.Sequential(nn.Flatten(), nn.Linear(48, 2, bias=False))
MODEL[1].weight.data = WEIGHT.clone()
LOGITS = IMAGES.flatten(1) @ WEIGHT.T
LABELS = LOGITS.argmax(1)
NORMS = {
    "linf": ("linf", torch.inf, 1),
    "l2": ("l2", 2, 2),
    "l1": (L1(), 1, torch.inf),
}  # with the dual order
IS_EVEN = torch.arange(COUNT) % 2 == 0


def compute_exact_distance(dual_order=1, mask=True, gap=None, normal=WEIGHT[0] - WEIGHT[1]):
    """Return the distance to a hyperplane, which by default is the decision boundary."""
    gap = (LOGITS[:, 0] - LOGITS[:, 1]).abs() if gap is None else gap
    return gap / (normal.view(SHAPE) * mask).expand(IMAGES.shape).flatten(1).norm(p=dual_order, dim=1)


def bracket_distance(distance):
    """Return budgets that suffice for exactly the even images."""
    return distance * torch.where(IS_EVEN, 1.05, 0.95)


@pytest.fixture
def one_plotted_image(monkeypatch):
    monkeypatch.setattr("feint.attacks.per_image.report.MAX_PLOTTED_IMAGES", 1)


def run_attack(images=IMAGES, labels=LABELS, model=MODEL, **options):
    return feint.attack(model, images, labels, progress=False, **options)


def compute_cross_entropy(outputs, labels):
    return F.cross_entropy(outputs, labels, reduction="none")


class Identity:
    """A `Transform` that leaves the optimum where it is."""

    def sample_params(self, sample_count, generator):
        return torch.ones(sample_count, 1, 1, 1)

    def transform_batch(self, images, params):
        return images * params


def create_with_optimizer(optimizer):
    return replace(create_default_attack(Linf()), optimizer=optimizer, step_size=InverseSqrtSchedule(1.0))


METHODS = {
    "auto": {},
    "fgsm": {"method": "fgsm"},
    "pgd": {"method": "pgd", "steps": 20},
    "transfer": {"method": "transfer", "steps": 30},
    "eot": {"survive": Identity(), "steps": 8},
    "loss": {"loss": compute_cross_entropy},
    "attack": {"method": TextbookPGD()},
    "steepest descent": {"method": create_with_optimizer(SteepestDescent())},
    "hybrid descent": {"method": create_with_optimizer(HybridDescent())},
    "adam": {"method": create_with_optimizer(Adam())},
    "apgd": {"method": create_with_optimizer(APGD(30))},
}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_returns_feasible_examples_and_true_successes(method, norm):
    threat_model, order, dual_order = NORMS[norm]
    eps = 1.5 * compute_exact_distance(dual_order, MASK).clamp_min(0.01)
    result = run_attack(eps=eps, norm=threat_model, mask=MASK, **METHODS[method])
    delta = result.images - IMAGES
    assert torch.equal((result.images * 255).round() / 255, result.images)
    assert not (delta * ~MASK).any()
    torch.testing.assert_close(result.distance, delta.flatten(1).norm(p=order, dim=1))
    assert (result.distance <= eps + 1e-6).all()
    assert (MODEL(result.images).argmax(1) != LABELS)[result.success].all()
    assert result.success.sum() >= (1 if method == "transfer" else COUNT - 2)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("transfer", "eot")])
def test_per_image_eps_and_mask_reach_the_exact_optimum(method, norm):
    threat_model, _, dual_order = NORMS[norm]
    eps = bracket_distance(compute_exact_distance(dual_order, MASK))
    result = run_attack(eps=eps, norm=threat_model, mask=MASK, quantize=False, **METHODS[method])
    if (method, norm) == ("pgd", "l1"):  # its fixed steps do not undo the random start
        assert not result.success[~IS_EVEN].any()
    else:
        assert torch.equal(result.success, IS_EVEN)


@pytest.mark.parametrize("loss", [None, compute_cross_entropy])
@pytest.mark.parametrize("norm", NORMS)
def test_minimum_norm_within_a_mask_is_the_exact_distance(norm, loss):
    threat_model, _, dual_order = NORMS[norm]
    result = run_attack(norm=threat_model, mask=MASK, loss=loss, quantize=False)
    ratio = result.distance / compute_exact_distance(dual_order, MASK)
    assert result.success.all()
    assert ratio.min() >= 1
    assert ratio.median() < 1.02


@pytest.mark.parametrize("target", [None, (1 - LABELS).tolist()])
def test_a_loss_is_maximized_on_labels_and_minimized_on_targets(target):
    def select_logit(outputs, labels):
        return outputs.gather(1, labels[:, None])[:, 0]

    result = run_attack(eps=0.01, target=target, loss=select_logit, method="fgsm", quantize=False)
    direction = WEIGHT[LABELS].sign() if target is None else -WEIGHT[1 - LABELS].sign()
    torch.testing.assert_close(result.images, IMAGES + 0.01 * direction.view(IMAGES.shape))


def create_criterion(gap):
    return LogitAbove(torch.zeros(COUNT, dtype=torch.long), LOGITS[:, 0] + gap)


GAPS = torch.linspace(0.5, 2, COUNT)


@pytest.mark.parametrize("options", [{}, {"method": "pgd"}, {"method": TextbookPGD()}, {"batch_size": 5}])
def test_a_criterion_reaches_the_exact_optimum(options):
    eps = bracket_distance(compute_exact_distance(gap=GAPS, normal=WEIGHT[0]))
    result = run_attack(eps=eps, criterion=create_criterion(GAPS), quantize=False, **options)
    assert torch.equal(result.success, IS_EVEN)


@pytest.mark.parametrize("options", [{"survive": Identity(), "steps": 16}, {"method": "transfer"}])
def test_a_criterion_combines_with_eot_and_transfer(options):
    criterion = create_criterion(GAPS)
    result = run_attack(eps=0.1, criterion=criterion, **options)
    assert result.success.all()
    assert (criterion.compute_margin(MODEL(result.images)) > 0).all()


def test_minimum_norm_follows_a_criterion():
    result = run_attack(norm="l2", criterion=create_criterion(GAPS), quantize=False)
    ratio = result.distance / compute_exact_distance(2, gap=GAPS, normal=WEIGHT[0])
    assert ratio.min() >= 1
    assert ratio.max() < 1.02


def test_a_criterion_without_gradient_takes_a_loss():
    class PredictsOne:
        def __getitem__(self, indices):
            return self

        def compute_margin(self, outputs):
            return outputs.argmax(1) - 0.5

    assert run_attack(
        eps=0.1, criterion=PredictsOne(), loss=lambda outputs, _: outputs.diff()[:, 0]
    ).success.all()
    with pytest.raises(feint.InputError, match=r"PredictsOne\.compute_margin is not differentiable"):
        run_attack(eps=0.1, criterion=PredictsOne())


def test_already_rate_and_saved_results_follow_the_components(tmp_path, one_plotted_image):
    gaps = torch.tensor([-1.0, 0.1, 50.0]).repeat(COUNT // 3)
    options = {"criterion": create_criterion(gaps), "norm": L1(), "method": TextbookPGD(), "mask": MASK}
    result = run_attack(eps=torch.linspace(0.3, 0.4, COUNT), out=tmp_path, **options)
    for actual in (result, feint.load(tmp_path)):
        assert torch.equal(actual.already, gaps < 0)
        assert torch.equal(actual.images[gaps < 0], IMAGES[gaps < 0])
        assert (actual.rate.hits, actual.rate.count) == (4, 8)
        with pytest.raises(feint.InputError, match="criterion=LogitAbove"):
            actual.score(MODEL)
    assert "LogitAbove is met for 4 of 8 perturbed images" in (tmp_path / "report.html").read_text()
    settings = json.loads((tmp_path / "result.json").read_text())["settings"]
    assert (settings["norm"], settings["method"]) == ("L1", "TextbookPGD()")


def test_a_projection_that_is_inexact_by_rounding_still_succeeds():
    class InexactL1(L1):
        def project_perturbation(self, delta, eps, images):
            return super().project_perturbation(delta, 1.0002 * eps, images)

    eps = bracket_distance(compute_exact_distance(torch.inf))
    result = run_attack(eps=eps, norm=InexactL1(), quantize=False)
    assert torch.equal(result.success, IS_EVEN)
    assert (result.distance <= eps + 1e-6).all()


def test_a_sparse_norm_is_as_strong_with_eps_as_without(tiny_net, test_digits):
    """Steepest steps alone change one pixel each, and stall far from the optimum."""
    options = {"images": test_digits[:6], "labels": None, "model": tiny_net, "norm": L1()}
    eps = 1.2 * run_attack(**options).distance + 0.01
    steepest = replace(create_default_attack(L1()), optimizer=SteepestDescent(momentum=0.5))
    assert run_attack(eps=eps, **options).success.sum() >= 5
    assert run_attack(eps=eps, method=steepest, **options).success.sum() < 5


def test_an_image_that_only_rounding_misclassifies_is_not_already_adversarial():
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    model[1].weight.data = torch.stack([torch.ones(48), -torch.ones(48)])
    model[1].bias.data = torch.tensor([-48, 48]) * 128.2 / 255
    images = torch.full((3, *SHAPE), 128.4 / 255)
    result = run_attack(images, model(images).argmax(1), model, eps=0.1)
    assert (result.rate.hits, result.rate.count) == (3, 3)


def test_masked_pixels_that_are_not_8_bit_are_returned_exactly():
    images = IMAGES + 0.001
    result = run_attack(images, eps=0.1, mask=MASK[0, 0].numpy())
    is_free = MASK[0].expand(images.shape)
    assert result.success.all()
    assert torch.equal(result.images[~is_free], images[~is_free])
    assert torch.equal((result.images[is_free] * 255).round() / 255, result.images[is_free])


@pytest.mark.parametrize(
    "options",
    [
        {"eps": [0.2, 0.3]},
        {"eps": 0.3, "method": TextbookPGD()},
        {"eps": 0.3, "loss": compute_cross_entropy},
        {"eps": 9000.0, "norm": L1(), "steps": 2},
        {"steps": 10},
    ],
)
def test_extensions_apply_to_files_at_their_own_size(options, photo_model, cat):
    files = [cat.resize((181, 121)), cat.resize((181, 121)).rotate(180)]
    mask = torch.ones(121, 181, dtype=torch.bool)
    mask[31:60, 41:90] = False  # it cuts through the blocks of 2 × 2 pixels
    result = run_attack(files, None, photo_model, mask=mask, **options)
    delta = result.images * 255 - torch.tensor(np.stack(files)).permute(0, 3, 1, 2)
    order = 1 if "norm" in options else torch.inf
    assert not (delta.round() * ~mask).any()
    assert (result.distance > 0).all()
    torch.testing.assert_close(result.distance, delta.round().flatten(1).norm(p=order, dim=1) / 255)
    assert (result.distance <= torch.tensor(options.get("eps", 1.0)) + 1e-6).all()
    assert result.success.all() or "norm" in options


class Interrupted(BaseException):
    pass


@pytest.mark.parametrize("component", ["method", "loss", "criterion", "norm", "mask", "eps"])
def test_a_run_resumes_only_with_the_same_components(component, tmp_path, monkeypatch):
    def scale_loss(factor):
        return lambda outputs, labels: factor * compute_cross_entropy(outputs, labels)

    class ScaledL1(L1):
        def __init__(self, tag):
            self.tag = tag

    first, second = {
        "method": (TextbookPGD(3), TextbookPGD(4)),
        "loss": (scale_loss(1), scale_loss(2)),
        "criterion": (create_criterion(0.1), create_criterion(0.2)),
        "norm": (ScaledL1(1), ScaledL1(2)),
        "mask": (MASK, ~MASK),
        "eps": (torch.linspace(0.1, 0.2, COUNT), torch.linspace(0.2, 0.1, COUNT)),
    }[component]
    monkeypatch.setattr(per_image, "MAX_SHARD_PIXELS", 1)
    monkeypatch.setattr("feint.execution.batching.MAX_CPU_BATCH_SIZE", 4)
    options = {"eps": 0.2, component: first}
    expected, shard_sizes, create_tracker = run_attack(**options), [], feint.CandidateTracker.__init__

    def count_shards(tracker, problem, **arguments):
        shard_sizes.append(len(problem))
        if len(shard_sizes) == 2:
            raise Interrupted
        create_tracker(tracker, problem, **arguments)

    monkeypatch.setattr(feint.CandidateTracker, "__init__", count_shards)
    with pytest.raises(Interrupted):
        run_attack(checkpoints=tmp_path, **options)
    actual = run_attack(checkpoints=tmp_path, **options)
    assert shard_sizes == [4] * 4  # the first of three shards is not repeated
    with pytest.warns(UserWarning, match="It is ignored"):
        run_attack(checkpoints=tmp_path, **options | {component: second})
    assert shard_sizes == [4] * 7
    assert torch.equal(actual.images, expected.images)
    assert torch.equal(actual.success, expected.success)
    assert torch.equal(actual.already, expected.already)


class ScriptedAttack:
    def __init__(self, script):
        self.script = script

    def generate_candidates(self, problem, tracker):
        return self.script(problem, tracker)


# ADVERSARIAL fools the model on every image, and nothing within ROBUST_EPS does.
ROBUST_EPS = 0.9 * compute_exact_distance().clamp_max(0.03)
DIRECTION = (WEIGHT[1 - LABELS] - WEIGHT[LABELS]).sign().view(IMAGES.shape)
ADVERSARIAL = IMAGES + 8 / 255 * DIRECTION


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (lambda _, tracker: tracker.submit_candidates(ADVERSARIAL), "above eps"),
        (lambda _, tracker: tracker.submit_candidates(IMAGES + 1), r"outside \[0, 1\]"),
        (lambda _, tracker: tracker.submit_candidates(IMAGES * torch.nan), "NaN"),
        (lambda _, tracker: tracker.submit_candidates(IMAGES[:, :1]), "must have shape"),
        (
            lambda problem, tracker: problem.eps.fill_(1) is tracker.submit_candidates(ADVERSARIAL),
            "above eps",
        ),
        (lambda problem, tracker: tracker.submit_candidates(problem.images.copy_(ADVERSARIAL)), "above eps"),
        (lambda _, tracker: setattr(tracker, "success", True), "success"),
        (lambda problem, _: problem.images, "submit_candidates"),
        (lambda *_: 1 / 0, "division by zero"),
    ],
)
def test_an_attack_that_breaks_its_contract_is_named(script, message):
    with pytest.raises(feint.InputError, match=rf"ScriptedAttack\.generate_candidates.*{message}"):
        run_attack(eps=ROBUST_EPS, quantize=False, method=ScriptedAttack(script))


def test_an_attack_cannot_change_masked_pixels():
    def change_all(problem, tracker):
        problem.mask.fill_(True)
        tracker.submit_candidates(ADVERSARIAL)

    with pytest.raises(feint.InputError, match=r"ScriptedAttack.*outside problem\.mask"):
        run_attack(eps=0.1, mask=MASK, method=ScriptedAttack(change_all))


def test_false_claims_are_no_successes():
    def claim_success(problem, tracker):
        tracker.success.fill_(True)
        problem.labels.copy_(1 - LABELS)
        problem.criterion.classes.copy_(1 - LABELS)
        tracker.submit_candidates(problem.images)
        tracker.submit_examples(ADVERSARIAL, problem.indices)

    result = run_attack(eps=ROBUST_EPS, quantize=False, method=ScriptedAttack(claim_success))
    assert not result.success.any()
    assert torch.equal(result.images, IMAGES)


def test_a_success_that_rounding_removes_does_not_count():
    distance = compute_exact_distance().view(-1, 1, 1, 1)
    candidates = IMAGES + (distance + 1e-4) * DIRECTION
    assert (MODEL(candidates).argmax(1) != LABELS).all()

    def submit_floats(problem, tracker):
        tracker.submit_candidates(candidates)
        tracker.submit_examples(candidates, problem.indices)

    result = run_attack(eps=0.1, method=ScriptedAttack(submit_floats))
    assert torch.equal(result.success, MODEL(result.images).argmax(1) != LABELS)
    assert 0 < result.success.sum() < COUNT


def test_repeated_submissions_to_a_random_model_do_not_add_successes():
    class Coin(nn.Module):
        def forward(self, images):
            return MODEL(images) + 100 * F.one_hot((torch.rand(len(images)) < 0.3).long(), 2)

    def submit_often(problem, tracker):
        for _ in range(60):
            tracker.submit_candidates(problem.images)

    labels = torch.zeros(COUNT, dtype=torch.long)
    assert run_attack(IMAGES, labels, Coin(), eps=0.1, method=ScriptedAttack(submit_often)).success.sum() <= 1


def test_an_attack_without_eps_keeps_its_smallest_success():
    def submit_radii(problem, tracker):
        for levels in (20, 1, 9, 12):
            tracker.submit_candidates(IMAGES + levels / 255 * DIRECTION)

    expected = torch.where(compute_exact_distance() < 1 / 255, 1 / 255, 9 / 255)
    torch.testing.assert_close(run_attack(method=ScriptedAttack(submit_radii)).distance, expected)


def test_only_an_attack_that_needs_gradients_requires_them():
    class NumpyModel(nn.Module):
        def forward(self, images):
            return torch.from_numpy(images.detach().flatten(1).numpy() @ WEIGHT.numpy().T)

    def submit_known(problem, tracker):
        tracker.submit_candidates(ADVERSARIAL)

    assert run_attack(model=NumpyModel(), eps=0.1, method=ScriptedAttack(submit_known)).success.all()
    with pytest.raises(feint.InputError, match="no gradients"):
        run_attack(model=NumpyModel(), eps=0.1, method=TextbookPGD())


def create_broken_criterion(**methods):
    return type("Broken", (), {"__getitem__": lambda self, _: self} | methods)()


class LeakyL1(L1):
    """It passes the probe, whose images have pixels at 0."""

    def project_perturbation(self, delta, eps, images):
        return super().project_perturbation(delta, eps * (1 if images.min() == 0 else 2), images)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": F.cross_entropy}, "loss cross_entropy must return one float per sample"),
        ({"loss": lambda outputs, _: outputs[:, 0] * torch.nan}, "loss <lambda> returned NaN"),
        ({"loss": lambda outputs, _: outputs[:, 0].detach()}, "must be differentiable"),
        ({"loss": lambda outputs: outputs}, "loss <lambda> failed"),
        ({"loss": "margin"}, "loss must be a function"),
        ({"criterion": create_broken_criterion()}, "Broken is not a Criterion: it has no compute_margin"),
        (
            {"criterion": create_broken_criterion(compute_margin=lambda _, z: z)},
            r"Broken\.compute_margin must",
        ),
        ({"criterion": create_broken_criterion(compute_margin=lambda _, z: z[:, 0] > 0)}, "torch.bool"),
        ({"criterion": create_broken_criterion(compute_margin=lambda _, z: z[:, 0] * torch.nan)}, "NaN"),
        ({"criterion": LogitAbove(LABELS[:3], GAPS[:3])}, r"LogitAbove\.__getitem__ failed"),
        ({"criterion": feint.Misclassification.from_labels(LABELS.repeat(2))}, "24 samples.*12 images"),
        ({"criterion": LogitAbove}, "got the class LogitAbove"),
        ({"criterion": create_criterion(1), "target": 0}, "target has no meaning"),
        ({"norm": LeakyL1(), "eps": 0.004, "quantize": False}, r"LeakyL1\.project_perturbation"),
        ({"mask": torch.ones(COUNT, 4, 4)}, r"does not broadcast.*mask\[:, None\]"),
        ({"mask": torch.full((4, 4), 0.5)}, "mask must be boolean"),
        ({"eps": [0.1, 0.2]}, "one number for each of the 12 images"),
        ({"eps": torch.linspace(-0.1, 0.1, COUNT)}, "eps must be"),
        ({"eps": torch.linspace(0.001, 0.1, COUNT)}, "below 1/255"),
        ({"method": TextbookPGD}, "Attack instance"),
        ({"method": TextbookPGD(), "steps": 3}, "steps configures the built-in methods"),
        ({"method": TextbookPGD(), "survive": "rotate"}, "survive configures the built-in methods"),
        ({"method": TextbookPGD(), "model": [MODEL, MODEL]}, "takes one model"),
    ],
)
def test_a_broken_component_or_combination_is_refused(options, message):
    with pytest.raises(feint.InputError, match=message):
        run_attack(**{"eps": 0.1} | options)


def test_verify_examples_counts_only_valid_examples(tmp_path, one_plotted_image):
    examples = ADVERSARIAL.clone()
    examples[0], examples[1] = IMAGES[0], IMAGES[1] + 0.2 * DIRECTION[1]
    examples[2, 0, 0, 0], examples[3, 0, 0, 0] = 1.01, torch.nan
    eps = torch.tensor([8 / 255] * 2 + [0.9] * 2 + [8 / 255] * 8)
    result = feint.verify_examples(MODEL, IMAGES, examples, LABELS, eps=eps)
    assert "Rejected as outside [0, 1]: 2 of 12" in result.save(tmp_path).read_text()
    for actual in (result, feint.load(tmp_path)):
        assert actual.success.tolist() == [False] * 4 + [True] * 8
        assert actual.beyond_eps.nonzero().flatten().tolist() == [1]
        assert actual.out_of_range.nonzero().flatten().tolist() == [2, 3]
        assert "Rejected as beyond eps: 1 of 12" in actual.finding()
        assert actual.transfer_to(MODEL)[0].hits.tolist() == [0] * 4 + [1] * 8
    assert result.score(MODEL).rate.tolist() == [0] * 4 + [1] * 8


def test_verify_examples_takes_a_norm_a_target_and_a_criterion():
    examples = (ADVERSARIAL * 255).round().byte().numpy()
    for eps, expected in ((48 * 8 / 255, True), (48 * 7.9 / 255, False)):
        result = feint.verify_examples(MODEL, IMAGES, examples, eps=eps, norm=L1(), target=1 - LABELS)
        assert result.success.tolist() == [expected] * COUNT
    criterion = create_criterion(0.0)
    result = feint.verify_examples(MODEL, IMAGES, ADVERSARIAL, criterion=criterion)
    assert torch.equal(result.success, criterion.compute_margin(MODEL(ADVERSARIAL)) > 0)
    with pytest.raises(feint.InputError, match="adversarial_images must have shape"):
        feint.verify_examples(MODEL, IMAGES, ADVERSARIAL[1:], eps=0.1)


def test_verify_examples_measures_files_at_their_own_size(photo_model, cat, tmp_path):
    attacked = feint.attack(photo_model, cat, eps=8 / 255)
    example = Image.fromarray((attacked.images[0] * 255).round().byte().permute(1, 2, 0).numpy())
    assert feint.verify_examples(photo_model, cat, example, eps=8 / 255).success.all()
    corner = np.array(example)
    corner[0, 0] += 128  # outside the model's crop
    assert feint.verify_examples(photo_model, cat, Image.fromarray(corner), eps=8 / 255).beyond_eps.all()
    with pytest.raises(feint.InputError, match="its original is 120×80"):
        feint.verify_examples(photo_model, cat, example.resize((48, 48)), eps=8 / 255)
    for name, stems in (("originals", "ab"), ("examples", "ac")):
        (tmp_path / name).mkdir()
        for stem in stems:
            cat.save(tmp_path / name / f"{stem}.png")
    with pytest.raises(feint.InputError, match=r"c\.png where images has b\.png"):
        feint.verify_examples(photo_model, tmp_path / "originals", tmp_path / "examples", eps=0.1)
