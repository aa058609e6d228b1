"""`audit` and `compare` with a user's threat model and attacks, and audit stages as methods of `attack`."""

from functools import partial

import pytest
import torch
from custom_components import L1, TextbookPGD, WeightedLinf
from model_behaviors import WrappedModel
from torch import nn

import feint
from feint.evaluation.audit import api
from feint.evaluation.audit import job as audit_job
from feint.evaluation.audit.gradient_stage import GradientStage
from feint.evaluation.audit.schedule import AuditSchedule, Stage
from feint.evaluation.audit.score_stages import FiniteDifferenceStage, SquareStage
from feint.evaluation.audit.shard import ShardAudit


class RadialL1(L1):
    """Its projection is feasible, but far from the nearest point."""

    def project_perturbation(self, delta, eps, images):
        delta = (images + delta).clamp(0, 1) - images
        return delta * (eps / self.compute_norm(delta).clamp_min(1e-12)).clamp_max(1)[:, None, None, None]


def build_l1_case(class_count, eps):
    """Return a linear model, images, and their exact worst-case margins from the fractional knapsack."""
    torch.manual_seed(class_count)
    net, images = nn.Sequential(nn.Flatten(), nn.Linear(48, class_count, bias=False)), torch.rand(200, 48)
    weight = net[1].weight.detach()
    labels = torch.arange(200) % class_count
    images = (images + 12 * torch.rand(200, 1) * (weight[labels] - weight.mean(0))).clamp(0, 1)
    gradients = weight - weight[labels, None]
    gains, order = gradients.abs().sort(descending=True)
    headroom = torch.where(gradients > 0, 1 - images[:, None], images[:, None]).gather(2, order)
    spent = (eps - headroom.cumsum(2) + headroom).clamp_min(0).minimum(headroom)
    margins = (gradients * images[:, None]).sum(2) + (gains * spent).sum(2)
    margins = margins.scatter(1, labels[:, None], -torch.inf).amax(1)
    hardest = torch.cat(
        [
            margins.where(sign * margins > 1e-3, sign * 9).mul(sign).argsort()[:count]
            for sign, count in ((1, 10), (-1, 2))
        ]
    )
    assert margins[hardest].abs().max() < 0.5
    return net, feint.Data(images[hardest].view(-1, 3, 4, 4), labels[hardest]), margins[hardest]


@pytest.fixture
def initial_stages_only(monkeypatch):
    monkeypatch.setattr(api, "AuditSchedule", partial(AuditSchedule, near_miss=(), exhaustive=()))


@pytest.mark.parametrize(("threat_model", "class_count"), [(L1(), 2), (RadialL1(), 30)])
def test_l1_audit_is_exact_on_a_linear_model(threat_model, class_count, initial_stages_only, tmp_path):
    net, data, margins = build_l1_case(class_count, eps=5)
    result = feint.audit(net, data, eps=5, norm=threat_model, out=tmp_path)
    assert torch.equal(result.robust, margins < 0)
    assert torch.equal(net(result.images).argmax(1) != data.labels, margins > 0)
    assert (result.images - data.images).abs().sum((1, 2, 3)).max() <= 5 * (1 + 1e-5)
    assert "no sound bound" in result.finding()
    assert result.as_json()["figures"]["certified_accuracy"]["rate"] is None
    assert feint.load(tmp_path).finding() == result.finding()


def test_l1_audit_is_exact_on_a_linear_model_without_gradients(initial_stages_only):
    net, data, margins = build_l1_case(3, eps=5)
    model = WrappedModel(net, lambda net, x: torch.tensor(net(x).tolist())).eval()
    assert torch.equal(feint.audit(model, data, eps=5, norm=L1()).robust, margins < 0)


def test_l1_audit_breaks_every_image_that_long_pgd_breaks(tiny_net, test_digits, initial_stages_only):
    data, eps, steps = test_digits[:8], torch.full((8,), 6.0), 300
    delta, expected = torch.zeros_like(data.images), torch.zeros(8, dtype=torch.bool)
    for step in range(steps):
        images = (data.images + delta).requires_grad_()
        logits = tiny_net(images)
        expected |= logits.argmax(1) != data.labels
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(logits, data.labels), images)
        direction = nn.functional.normalize(gradient.flatten(1)).view_as(delta)
        delta = L1().project_perturbation(delta + 4 * (1 - step / steps) * direction, eps, data.images)
    assert 2 < expected.sum() < 8
    result = feint.audit(tiny_net, data, eps=6, norm=L1())
    assert not (expected & ~result.broken).any()
    assert not result.notes


def build_weighted_case(bounds):
    """Return a linear model, and images of which exactly the first two can be broken within `bounds`."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    gradient, center = (net[1].weight[1] - net[1].weight[0]).detach(), 0.6 + 0.2 * torch.rand(1, 3, 4, 4)
    net[1].bias.data -= net(center)[0].detach()
    offsets = torch.tensor([0.9, 0.99, 1.01]).view(3, 1, 1, 1) * bounds * gradient.sign().view(3, 4, 4)
    return net, feint.Data(center - offsets, torch.zeros(3, dtype=torch.long))


# With eps=1, the norm magnifies the float32 rounding of a pixel with a small bound beyond the tolerance.
BOUNDS = torch.tensor([0.1, 8, 0.5, 3]).repeat(3, 4, 1) / 255


@pytest.mark.parametrize("has_gradient", [True, False])
def test_masked_weighted_audit_is_exact_on_a_linear_model(has_gradient, initial_stages_only):
    mask = torch.ones(3, 4, 4, dtype=torch.bool).triu()
    net, data = build_weighted_case(BOUNDS * mask)
    model = net if has_gradient else WrappedModel(net, lambda net, x: torch.tensor(net(x).tolist())).eval()
    result = feint.audit(model, data, eps=1, norm=WeightedLinf(BOUNDS), mask=mask)
    assert result.robust.tolist() == [False, False, True]
    assert net(result.images).argmax(1).tolist() == [1, 1, 0]
    assert ((result.images - data.images).abs() <= BOUNDS * mask * (1 + 1e-5)).all()


def test_square_stage_reaches_the_corner_of_a_weighted_ball(monkeypatch):
    stages = {"initial": (), "near_miss": (), "exhaustive": (), "probe": Stage("box", SquareStage(400))}
    monkeypatch.setattr(AuditSchedule, "generalize_norm", lambda self: AuditSchedule(**stages))
    net, data = build_weighted_case(BOUNDS)
    result = feint.audit(net, data[:1], eps=1, norm=WeightedLinf(BOUNDS))
    assert [(row.stage, row.broken) for row in result.work] == [("box", 1)]


def test_compare_accepts_a_threat_model(initial_stages_only):
    net, data, _ = build_l1_case(2, eps=5)
    result = feint.compare(net, net, data, eps=5, norm=RadialL1(), restarts=1, steps=2, per_image=4)
    assert result.after.per_image_accuracy < result.after.clean_accuracy
    assert result.after.certified_accuracy is None
    assert "RadialL1 norm 5" in result.finding()
    assert "noise" in result.plots()


class Backdoored(nn.Module):
    """Predicts class 0, unless the first row of pixels matches `TRIGGER`, which no search finds."""

    TRIGGER = 0.5 + torch.linspace(-0.07, 0.08, 4)

    def forward(self, images):
        is_triggered = (images[:, 0, 0] - self.TRIGGER).abs().amax(1) < 1e-4
        logit = images.mean((1, 2, 3)) - 2 + 9 * is_triggered
        return torch.stack([-logit, logit], 1)


class TriggerAttack:
    """Inserts the trigger into the images where that is within `eps`."""

    def __init__(self, version=0):
        self.version = version

    def generate_candidates(self, problem, tracker):
        images = problem.images.clone()
        images[:, 0, 0] = Backdoored.TRIGGER
        tracker.submit_candidates(problem.images + problem.project_perturbation(images - problem.images))


class CallbackAttack:
    def __init__(self, callback):
        self.generate_candidates = callback


def audit_backdoor(*attacks, **options):
    """Image 0 is misclassified, and the trigger is within eps of images 1 and 3."""
    images = torch.tensor([0.5, 0.5, 0.9, 0.51]).view(4, 1, 1, 1).repeat(1, 1, 4, 4)
    return feint.audit(Backdoored().eval(), (images, [1, 0, 0, 0]), eps=0.1, attacks=attacks, **options)


def test_custom_attacks_get_the_unbroken_images_and_their_own_rows(initial_stages_only, tmp_path):
    result = audit_backdoor(TextbookPGD(2), TriggerAttack(), TriggerAttack(), out=tmp_path)
    rows = [(row.stage, row.images, row.broken) for row in feint.load(tmp_path).work[-4:-1]]
    assert rows == [("TextbookPGD", 3, 0), ("TriggerAttack", 3, 2), ("TriggerAttack (attacks[2])", 1, 0)]
    assert result.robust.tolist() == [False, False, True, False]
    assert torch.equal(Backdoored()(result.images).argmax(1), result.answers)
    assert "TriggerAttack" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("version", "expected_shard_count"), [(0, 1), (1, 2)])
@pytest.mark.filterwarnings("ignore:.*is from a run with")
def test_only_the_same_custom_attack_resumes(
    version, expected_shard_count, initial_stages_only, tmp_path, monkeypatch
):
    monkeypatch.setattr("feint.reporting.page.render", lambda result: "")
    monkeypatch.setattr(audit_job, "MAX_SHARD_IMAGES", 2)
    monkeypatch.setattr("feint.execution.batching.MAX_CPU_BATCH_SIZE", 2)
    shards = []

    def count_shard(shard):
        shards.append(shard)
        if len(shards) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(ShardAudit, "certify_images", count_shard)
    with pytest.raises(KeyboardInterrupt):
        audit_backdoor(TriggerAttack(), out=tmp_path)
    result = audit_backdoor(TriggerAttack(version), out=tmp_path)
    assert len(shards) - 2 == expected_shard_count
    assert result.robust.tolist() == [False, False, True, False]


def submit_with_false_labels(problem, tracker):
    problem.labels.fill_(1)
    problem.criterion.classes.fill_(1)
    tracker.submit_candidates(problem.images)


def mark_success(problem, tracker):
    tracker.success.fill_(True)
    tracker._success.fill_(True)


@pytest.mark.parametrize("callback", [submit_with_false_labels, mark_success])
def test_false_claim_breaks_no_image(callback, initial_stages_only):
    assert audit_backdoor(CallbackAttack(callback)).robust.tolist() == [False, True, True, True]


def submit_with_larger_eps(problem, tracker):
    problem.eps.mul_(10)
    TriggerAttack().generate_candidates(problem, tracker)


@pytest.mark.parametrize(
    "callback",
    [
        submit_with_larger_eps,
        lambda problem, tracker: tracker.submit_candidates(problem.images * torch.nan),
        lambda problem, tracker: problem.images,
        lambda problem, tracker: 1 / 0,
    ],
)
def test_attack_that_breaks_its_contract_is_named(callback, initial_stages_only):
    with pytest.raises(feint.InputError, match=r"CallbackAttack\.generate_candidates"):
        audit_backdoor(CallbackAttack(callback))


@pytest.mark.parametrize("attack", [TriggerAttack, "pgd", None])
def test_object_that_is_no_attack_is_refused(attack):
    with pytest.raises(feint.InputError, match=r"attacks\[0\]"):
        audit_backdoor(attack)


@pytest.mark.parametrize("stage", [GradientStage(10), SquareStage(600), FiniteDifferenceStage()])
def test_audit_stage_is_a_method_of_attack(stage):
    net = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    net[1].weight.data = torch.tensor([[1.0, 1, 1, 1], [0, 0, 0, 0]])
    net[1].bias.data = torch.tensor([-1.6, 0])  # class 0 while the mean pixel is above 0.4
    images, eps = torch.full((2, 1, 2, 2), 0.5), torch.tensor([0.09, 0.11])
    result = feint.attack(net, images, [0, 0], eps=eps, method=stage)
    assert result.success.tolist() == [False, True]
    with pytest.raises(feint.InputError, match="target"):
        feint.attack(net, images, [0, 0], eps=eps, target=1, method=stage)
