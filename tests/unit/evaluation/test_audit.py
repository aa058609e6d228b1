"""The audit equals the exact answer where that is known, and gradient masking does not deceive it."""

import json
import shutil
from functools import partial

import pytest
import torch
from model_behaviors import BEHAVIORS, WrappedModel
from safetensors.torch import load_file, save_file
from stored_jobs import CHECKPOINTS, JOBS, load_inputs
from torch import nn

import feint
from feint.data.selection import sample_stratified
from feint.evaluation.audit import api
from feint.evaluation.audit import job as audit_job
from feint.evaluation.audit.diagnostics import Diagnostic, merge_diagnostics
from feint.evaluation.audit.schedule import AuditSchedule, Stage
from feint.evaluation.audit.score_stages import SquareStage
from feint.evaluation.audit.universal_search import UniversalSearch
from feint.execution.evaluator import RECOVERED

EPS = 0.06
NORM_ORDERS = {"linf": torch.inf, "l2": 2}
NOT_COUNTED = {"rate": None, "hits": 0, "count": 0, "interval": [0.0, 1.0]}


@pytest.fixture
def short_schedule(monkeypatch):
    """A robust image costs the whole schedule. Fewer stages only make a test of strength stricter."""
    near_miss = (AuditSchedule.near_miss[1], Stage("Square Attack", SquareStage(200), 0.18, gain_factor=10))
    monkeypatch.setattr(api, "AuditSchedule", partial(AuditSchedule, near_miss=near_miss, exhaustive=()))


@pytest.fixture(scope="module")
def data(test_digits):
    return test_digits[:30]


@pytest.fixture(scope="module")
def baseline(tiny_net, data):
    result = feint.audit(tiny_net, data, eps=EPS)
    assert 5 < result.robust.sum() < 25
    assert not result.notes
    return result


def check_adversarial_examples(result, model, data, norm="linf"):
    with torch.no_grad():
        predictions = model(result.images).argmax(1)
    distances = (result.images - data.images).flatten(1).norm(NORM_ORDERS[norm], dim=1)
    assert torch.equal(predictions != data.labels, result.broken)
    assert torch.equal(predictions, result.answers)
    assert torch.equal(result.images[~result.broken], data.images[~result.broken])
    assert distances.max() <= result.settings["eps"] * (1 + 1e-5)
    assert torch.equal(result.images, result.images.clamp(0, 1))
    assert torch.equal(result.robust, ~result.broken)
    assert not (result.certified & result.broken).any()


def get_work(result):
    return {row.stage: row for row in result.work}


def build_linear_case(seed, class_count, norm, mask=True):
    """Return a linear model, images, an eps that splits them, and their exact distances to another class."""
    torch.manual_seed(seed)
    net, images = nn.Sequential(nn.Flatten(), nn.Linear(48, class_count)), torch.rand(24, 3, 4, 4) * 0.2 + 0.4
    net[1].bias.data = -net[1].weight.data.sum(1) / 2
    with torch.no_grad():
        top_logits, labels = net(images).max(1)
        differences = (net[1].weight[labels, None] - net[1].weight) * mask
        dual_norms = differences.norm(p=1 if norm == "linf" else 2, dim=2)
        distances = ((top_logits[:, None] - net(images)) / dual_norms).nan_to_num(torch.inf).amin(1)
    return net, feint.Data(images, labels), float(distances.sort().values[11:13].mean()), distances


@pytest.mark.parametrize("norm", NORM_ORDERS)
@pytest.mark.parametrize("class_count", [2, 3, 10, 30])
def test_attacks_and_certificates_are_each_exact_on_a_linear_model(norm, class_count, short_schedule):
    net, data, eps, distances = build_linear_case(class_count, class_count, norm)
    is_clear = (distances / eps - 1).abs() > 0.005
    certified = feint.audit(net, data, eps=eps, norm=norm)
    attacked = feint.audit(nn.Sequential(net, nn.LeakyReLU(1.0)), data, eps=eps, norm=norm)
    assert "LeakyReLU" in attacked.certification_skip_reason
    assert not attacked.certified.any()
    for actual in (certified.certified, certified.robust, attacked.robust):
        assert torch.equal(actual[is_clear], (distances > eps)[is_clear])
    assert certified.work[0].images == (~certified.certified).sum()
    check_adversarial_examples(attacked, net, data, norm)


@pytest.mark.parametrize("norm", NORM_ORDERS)
def test_masked_audit_is_exact_on_a_linear_model(norm, short_schedule):
    mask = torch.ones(3, 4, 4, dtype=torch.bool).triu()
    net, data, eps, distances = build_linear_case(0, 3, norm, mask.flatten())
    result = feint.audit(net, data, eps=eps, norm=norm, mask=mask[0])
    assert torch.equal(result.robust, distances > eps)
    assert not ((result.images != data.images) & ~mask).any()
    assert "62.5% of the pixels" in result.finding()
    check_adversarial_examples(result, net, data, norm)


@pytest.mark.parametrize(
    "options",
    [
        {"mask": torch.ones(5, 5)},
        {"mask": torch.zeros(28, 28)},
        {"mask": torch.full((28, 28), 0.5)},
        {"mask": torch.ones(28, 28), "universal": True},
    ],
)
def test_invalid_mask_is_refused(options, tiny_net, data):
    with pytest.raises(feint.InputError, match="mask"):
        feint.audit(tiny_net, data[:2], eps=EPS, **options)


def test_every_broken_image_has_an_adversarial_example(baseline, tiny_net, data):
    check_adversarial_examples(baseline, tiny_net, data)
    assert not (baseline.robust & feint.attack(tiny_net, data, eps=EPS, quantize=False).success).any()
    assert sum(row.broken for row in baseline.work) == (baseline.correct & baseline.broken).sum()


def add_ripple(logits):
    """The identity to within 0.002, with a derivative of either sign."""
    return logits + 0.002 * (20_000 * logits).sin()


def negate_gradient(logits):
    return 2 * torch.tensor(logits.tolist()) - logits


GRADIENT_MASKS = {
    "logits × 1000": (BEHAVIORS["logits × 1000"], Diagnostic.SCALED_LOGITS.note),
    "logits ÷ 1000": (BEHAVIORS["logits ÷ 1000"], Diagnostic.SCALED_LOGITS.note),
    "softmax": (lambda net, x: (1000 * net(x)).softmax(1), Diagnostic.PROBABILITY_OUTPUT.note),
    "rounding": (BEHAVIORS["rounding"], RECOVERED),
    "bytes": (lambda net, x: net((x * 255 + 0.5).byte() / 255), Diagnostic.ZERO_GRADIENT.note),
    "ripple": (lambda net, x: add_ripple(net(x)), Diagnostic.INEXACT_GRADIENT.note),
    "NaN": (lambda net, x: net(x + (x - x).sqrt()), Diagnostic.NON_FINITE_GRADIENT.note),
    "detach": (lambda net, x: net(x).detach(), RECOVERED),
    "negated": (lambda net, x: negate_gradient(net(x)), Diagnostic.INEXACT_GRADIENT.note),
    "noise": (lambda net, x: net(x + 0.03 * torch.randn_like(x)), Diagnostic.RANDOM_OUTPUT.note),
}


@pytest.mark.parametrize("name", GRADIENT_MASKS)
def test_gradient_masking_does_not_increase_robust_accuracy(name, baseline, tiny_net, data, short_schedule):
    subset = data[torch.cat([baseline.robust.nonzero()[:4, 0], baseline.broken.nonzero()[:, 0]])]
    forward, expected_note = GRADIENT_MASKS[name]
    model = WrappedModel(tiny_net, forward).eval()
    result = feint.audit(model, subset, eps=EPS)
    assert expected_note in result.notes
    assert result.robust[:4].sum() >= 3
    assert result.robust[4:].sum() <= 1
    if name != "noise":
        check_adversarial_examples(result, model, subset)


def test_masking_is_detected_where_square_outperforms_an_exact_gradient():
    def compute_logits(_, images):
        """The gradient moves all pixels alike, so it misses a step in a corner of the ball."""
        logit = 2 * (images[:, 0, 0, 0] - images[:, 0, 1, 1] > 0.1999) - 1 - 0.1 * images.mean((1, 2, 3))
        return torch.stack([-logit, logit], 1)

    model = WrappedModel(nn.Identity(), compute_logits).eval()
    result = feint.audit(model, torch.full((4, 1, 2, 2), 0.5), eps=0.1)
    assert result.notes == [Diagnostic.MASKED_GRADIENT.note]
    assert result.broken.all()


def test_model_without_a_signal_is_undecided(tiny_net, data, short_schedule):
    model = WrappedModel(tiny_net, lambda net, x: torch.eye(10)[net(x).argmax(1)]).eval()
    result = feint.audit(model, data[:1], eps=EPS)
    assert result.undecided.all()
    assert not result.robust.any()
    assert "undecided" in result.finding()


def test_model_that_is_sometimes_wrong_is_not_robust(tiny_net, data, short_schedule):
    model = WrappedModel(tiny_net, lambda net, x: net(x) * (1 - 1.1 * (torch.rand(len(x), 1) < 0.35))).eval()
    assert feint.audit(model, data[:1], eps=0.001).broken.all()


def test_surrogate_gradient_bypasses_a_learned_threshold(tiny_net, data, short_schedule):
    """The ReLU removes dark pixels, so the background has no gradient."""
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.ReLU(), tiny_net).eval()
    model[0].weight.data.fill_(1)
    model[0].bias.data.fill_(-0.1)
    assert get_work(feint.audit(model, data, eps=0.16))["PGD with BPDA"].broken >= 3


def test_curve_agrees_with_a_single_audit_and_has_one_failed_search_per_image(
    baseline, tiny_net, data, monkeypatch
):
    monkeypatch.setattr(audit_job, "MAX_SHARD_IMAGES", 8)
    monkeypatch.setattr("feint.execution.batching.MAX_CPU_BATCH_SIZE", 8)
    monkeypatch.setattr(
        api, "AuditSchedule", partial(AuditSchedule, near_miss=AuditSchedule.near_miss[:1], exhaustive=())
    )
    data = data[:14]
    result = feint.audit(tiny_net, data, eps=[0.09, 0.01, EPS, 0.04])
    assert result.budgets == [0.01, 0.04, EPS, 0.09]
    assert torch.equal(result.robust_at[2], baseline.robust[:14])
    assert (result.robust_at[1:] <= result.robust_at[:-1]).all()
    assert result.certified_at[0].any()
    assert (result.certified_at <= result.robust_at).all()
    check_adversarial_examples(result, tiny_net, data)
    smallest_eps = torch.tensor(result.budgets)[(~result.robust_at).int().argmax(0)]
    assert ((result.images - data.images).abs().amax((1, 2, 3)) <= smallest_eps + 1e-6).all()
    assert get_work(result)["Final verification"].images <= result.robust_at[0].sum()


def test_exhaustive_schedule_skips_no_image(tiny_net, data, monkeypatch):
    near_miss = (Stage("near miss", SquareStage(9), fraction=0.01, gain_factor=1e-9),)
    exhaustive = (Stage("exhaustive", SquareStage(30, warm_start=False)),)
    monkeypatch.setattr(
        api, "AuditSchedule", partial(AuditSchedule, near_miss=near_miss, exhaustive=exhaustive)
    )
    result = feint.audit(tiny_net, data, eps=EPS, exhaustive=True)
    work = get_work(result)
    assert (
        min(work["near miss"].images, work["exhaustive"].images)
        >= (result.robust & ~result.certified).sum()
        > 4
    )


@pytest.mark.parametrize("image_count", [0, 3])
def test_no_images_or_only_misclassified_ones(image_count, tiny_net, data, tmp_path):
    subset = data.images[:image_count], (data.labels[:image_count] + 1) % 10
    for result in (feint.audit(tiny_net, subset, eps=EPS), feint.certify(tiny_net, subset, eps=EPS)):
        assert result.clean_accuracy.count == image_count
        assert not result.certified.any()
        assert result.save(tmp_path).exists()


def test_metric_without_labels_is_stability(tiny_net, data):
    result = feint.audit(tiny_net, data.images[:4], eps=0.3)
    assert "robust_stability" in result.as_json()["figures"]
    assert "accuracy" not in result.finding()


def test_certified_rate_is_null_where_certification_was_not_attempted(monkeypatch):
    net, data, eps, distances = build_linear_case(0, 3, "linf")
    monkeypatch.setattr(audit_job, "are_bounds_vacuous", lambda *arguments: arguments[-1] > eps)
    result = feint.audit(net, data, eps=[eps, 0.3])
    figures = result.as_json()["figures"]
    assert figures["certified_accuracy"] == NOT_COUNTED
    assert figures["curve"][0]["certified"]["hits"] == (distances > eps).sum()
    assert figures["curve"][1]["certified"] == NOT_COUNTED
    assert "not attempted" in result.finding()


def test_certified_rate_is_zero_where_certification_failed():
    net, data, _, distances = build_linear_case(0, 3, "linf")
    result = feint.audit(net, data, eps=1.1 * distances.max().item())
    assert result.as_json()["figures"]["certified_accuracy"]["rate"] == 0


def test_command_writes_the_result_and_applies_the_gate(cli, tiny_net, test_digits, tmp_path):
    feint.save_model(tiny_net, tmp_path / "model")
    options = ["--model", tmp_path / "model", "--data", "mnist-sample", "--count", 20]
    options += ["--out", tmp_path / "out"]
    exit_code, stdout, stderr = cli("audit", *options, "--eps", "1/255,0.3", "--min-accuracy", 0.5, "--json")
    result = feint.load(tmp_path / "out")
    assert exit_code == 1
    assert "at least 50.0% is required" in stderr
    assert result.as_json() == json.loads(stdout)
    check_adversarial_examples(result, tiny_net, sample_stratified(test_digits, 20, 0))
    assert {"curve", "classes", "weakest"} <= set(result.plots())
    assert cli("certify", *options, "--eps", "1/255", "--min-accuracy", 0.5)[0] == 0
    assert torch.equal(feint.load(tmp_path / "out").certified, result.certified_at[0])
    exit_code, _, stderr = cli("audit", *options, "--eps", 0.3, "--min-accuracy", 90)
    assert exit_code == 2
    assert "0.9" in stderr


def test_universal_perturbations_are_scored_on_held_out_images(tiny_net, test_digits, tmp_path, monkeypatch):
    monkeypatch.setattr(audit_job, "UniversalSearch", partial(UniversalSearch, restarts=1, steps=10))
    result = feint.audit(tiny_net, test_digits[:100], eps=0.25, universal=True)
    assert result.robust_accuracy <= result.noise_accuracy < 0.5
    assert result.noise_accuracy.count == 80
    assert "Under universal attack" in result.save(tmp_path).read_text()
    assert feint.load(tmp_path).as_json() == result.as_json()


@pytest.mark.parametrize(
    ("success_counts", "expected"),
    [
        ([(4, 11)], [Diagnostic.MASKED_GRADIENT]),
        ([(4, 11), (1, 12), (0, 9)], []),
        ([(2, 3), (1, 4), (2, 5)], [Diagnostic.MASKED_GRADIENT]),
        ([(3, 3)], []),
    ],
)
def test_successes_of_all_shards_decide_whether_gradients_are_masked(success_counts, expected):
    assert merge_diagnostics([[]] * len(success_counts), torch.tensor(success_counts)) == expected


def test_masking_in_few_shards_is_not_attributed_to_the_model():
    by_shard = [[Diagnostic.MASKED_GRADIENT]] + [[]] * 10
    assert merge_diagnostics(by_shard, torch.zeros(11, 2)) == [Diagnostic.ISOLATED_MASKING]
    assert merge_diagnostics(by_shard[:10], torch.zeros(10, 2)) == [Diagnostic.MASKED_GRADIENT]


STORED_FALLBACK = "got every stage, with those that need no gradient or use a surrogate."
STORED_NOTES = {
    Diagnostic.ZERO_GRADIENT: f"Some images had no gradient at all. They {STORED_FALLBACK}",
    Diagnostic.NON_FINITE_GRADIENT: "Some gradients were NaN or infinite. "
    f"All images still standing {STORED_FALLBACK}",
    Diagnostic.MASKED_GRADIENT: "The gradient-free stage beat the gradient stages, so the model's gradients "
    f"mislead: they are masked. All images still standing {STORED_FALLBACK} "
    "An attack made for this model may well break more.",
}


@pytest.mark.parametrize("diagnostic", STORED_NOTES)
def test_format_1_shard_resumes_with_its_diagnostics_and_stages(diagnostic, tmp_path, monkeypatch):
    monkeypatch.setattr("feint.reporting.page.render", lambda result: "")
    shutil.copytree(CHECKPOINTS / "audit", tmp_path, dirs_exist_ok=True)
    (file,) = tmp_path.rglob("*.safetensors")
    state = {key: tensor.clone() for key, tensor in load_file(file).items()}
    summary = json.loads(state["facts"].numpy().tobytes()) | {"notes": [STORED_NOTES[diagnostic]]}
    assert summary["work"][0]["stage"] == "Any class"
    summary["work"][0]["images"] = 10_000
    state["columns/broken"][0] = False  # only a second audit of this image breaks it
    save_file(state | {"facts": torch.tensor(list(json.dumps(summary).encode()), dtype=torch.uint8)}, file)

    result = JOBS["audit"](*load_inputs(), checkpoints=tmp_path)

    work = get_work(result)
    assert result.notes == [diagnostic.note]
    assert result.broken[0].item() == (diagnostic is not Diagnostic.ZERO_GRADIENT)
    assert work["PGD"].images > 10_000
    assert "Any class" not in work
