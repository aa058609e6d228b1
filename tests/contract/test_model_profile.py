"""Every entry point reads a model's outputs and behavior correctly, or refuses the model."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from entry_points import (
    CERTIFICATION_JOBS,
    JOBS,
    TRAINING,
    compute_job_output,
    parametrize_jobs,
    parametrize_jobs_except,
)
from model_behaviors import WrappedModel
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torchvision import transforms

import feint
from feint.execution.evaluator import open_evaluator
from feint.execution.profile import GradientStatus
from feint.models.copying import copy_module

GRADIENT_JOBS = ["universal", "attack", "eot", "minimum norm", "transfer", "patch"]
GRADIENT_JOBS += ["universal training", "per-image training"]


def build_linear_model(output_count=3, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, output_count)).eval()
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    return model


def sample_images(count=6):
    return torch.randint(80, 176, (count, 1, 8, 8), generator=torch.Generator().manual_seed(0)) / 255


def build_profile(model, images=None, **options):
    with open_evaluator(model, sample_images() if images is None else images, **options) as evaluator:
        evaluator.prepare_gradients()
        return evaluator.profile


def call_through_numpy(net, images):
    return net(torch.from_numpy(images.detach().numpy()))


AMBIGUOUS_OUTPUTS = {
    "clamped probability": (lambda net, x: (net(x)[:, :1] + 0.5).clamp(0.01, 0.99), "output="),
    "percentage": (lambda net, x: 100 * net(x)[:, 0].sigmoid(), "output="),
    "log-probability of one class": (lambda net, x: F.logsigmoid(net(x)[:, 0]), "output="),
    "features first": (lambda net, x: (x.flatten(1), net(x)), "output="),
    "two heads": (lambda net, x: (net(x), x.flatten(1)[:, :5] * 2), "output="),
    "unit-norm embedding": (lambda net, x: (z := net(x)) / z.norm(dim=1, keepdim=True), "embedding"),
    "pooled features": (lambda net, x: F.avg_pool2d((x - 0.4).relu(), 2).flatten(1), "embedding"),
}


@parametrize_jobs
def test_ambiguous_outputs_are_refused_with_the_argument_that_settles_them(job):
    data = sample_images(), torch.zeros(6, dtype=torch.long)
    for run, message in AMBIGUOUS_OUTPUTS.values():
        with pytest.raises(feint.InputError, match=message):
            JOBS[job](WrappedModel(build_linear_model(), run), data)
    for task in ("multi-label", "embedding"):
        with pytest.raises(feint.InputError, match="does not support"):
            JOBS[job](feint.Classifier(build_linear_model(), task=task), data)


@parametrize_jobs_except(*TRAINING)
def test_independent_sigmoids_are_refused_unless_the_task_is_stated(job):
    net, images = nn.Sequential(build_linear_model(), nn.Sigmoid()), sample_images()
    with pytest.raises(feint.InputError, match="multi-label"):
        JOBS[job](net, (images, net(images).argmin(1)))
    if job != "certify":
        JOBS[job](feint.Classifier(net, task="multiclass"), (images, net(images).argmin(1)))


def test_independent_sigmoids_keep_their_probabilities():
    net, images = nn.Sequential(build_linear_model(), nn.Sigmoid()), sample_images()
    top = feint.classify(feint.Classifier(net, task="multiclass"), images).top
    torch.testing.assert_close(top.probabilities, net(images).sort(descending=True).values)


@parametrize_jobs
def test_an_output_function_selects_the_scores(job):
    net, images = build_linear_model(), sample_images()
    data = images, net(images).argmax(1)
    model = feint.Classifier(
        WrappedModel(net, lambda net, x: (x.flatten(1), net(x))), output=lambda pair: pair[1]
    )
    torch.testing.assert_close(compute_job_output(job, model, data), compute_job_output(job, net, data))


def test_logits_that_are_computed_from_the_other_tuple_elements_need_no_output_argument():
    net, images = build_linear_model(), sample_images()
    model = WrappedModel(net, lambda net, x: (z := net[1](features := net[0](x) * 1), features, z.softmax(1)))
    assert torch.equal(feint.classify(model, images).top.indices[:, 0], net(images).argmax(1))


BINARY_MODELS = {
    "logit": (lambda net, x: net(x), None),
    "sigmoid": (lambda net, x: net(x).sigmoid(), None),
    "mean of sigmoids": (lambda net, x: (net(x).sigmoid() + (2 * net(x)).sigmoid()) / 2, None),
    "softmax column": (lambda net, x: torch.cat([-net(x), net(x)], 1).softmax(1)[:, 1], None),
    "clamped": (lambda net, x: (net(x) / 4 + 0.5).clamp(0.01, 0.99), "probabilities"),
}


@pytest.mark.parametrize("name", BINARY_MODELS)
def test_a_single_output_gives_the_exact_robust_accuracy(name):
    net, images, (run, output) = build_linear_model(1), sample_images(16), BINARY_MODELS[name]
    logits = net(images)[:, 0].detach()
    distances = logits.abs() / net[1].weight.detach().abs().sum()
    eps = float(distances.sort().values[7:9].mean())
    report = feint.audit(
        feint.Classifier(WrappedModel(net, run), output=output), (images, logits > 0), eps=eps
    )
    assert torch.equal(report.robust, distances > eps)
    assert not (report.certified & (distances <= eps)).any()


@pytest.mark.parametrize(
    ("run", "arguments", "message"),
    [
        (lambda net, x: net(x), {"output": "probabilities"}, r"in \[0, 1\]"),
        (lambda net, x: net(x)[:, 0].sigmoid(), {"output": "logits"}, "ends in a sigmoid"),
        (lambda net, x: net(x), {"task": "binary"}, "one or two outputs"),
    ],
)
def test_arguments_that_contradict_the_model_are_refused(run, arguments, message):
    with pytest.raises(feint.InputError, match=message):
        feint.classify(
            feint.Classifier(WrappedModel(build_linear_model(), run), **arguments), sample_images()
        )


@pytest.mark.parametrize("job", ["attack", "minimum norm", "transfer", "query", "audit"])
def test_a_tie_in_saturated_outputs_is_no_success(job):
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 2), nn.Sigmoid())
    net[1].weight.data = torch.tensor([[0.0], [100 / 64]]).repeat(1, 64)
    net[1].bias.data = torch.tensor([25.0, -35.0])  # class 0 is always 1.0, and wins every tie
    result = JOBS[job](net, (torch.full((2, 1, 8, 8), 102 / 255), torch.zeros(2, dtype=torch.long)))
    assert not (result.broken if job == "audit" else result.success).any()


@pytest.mark.parametrize("job", ["attack", "minimum norm", "query", "audit"])
@pytest.mark.parametrize("mask_value", [-1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf])
def test_a_masked_class_does_not_block_successes(job, mask_value):
    net, images = build_linear_model(), sample_images()
    model = WrappedModel(net, lambda net, x: F.pad(net(x), (0, 1), value=mask_value))
    results = (JOBS[job](one, (images, net(images).argmax(1))) for one in (model, net))
    actual, expected = (result.broken if job == "audit" else result.success for result in results)
    assert actual.sum() >= expected.sum() >= 5


def test_an_image_with_nan_outputs_within_eps_is_not_robust():
    net = build_linear_model()
    net[1].bias.data[1] += 50
    model = WrappedModel(net, lambda net, x: net(x) + (x[:, 0, 0, :1] - 0.45).log())
    report = feint.audit(model, (torch.full((1, 1, 8, 8), 0.5), [1]), eps=0.1)
    assert report.undecided.all()


class RareFlip(nn.Module):
    def __init__(self, generator, sample_uniform):
        super().__init__()
        self.generator, self.sample_uniform = generator, sample_uniform

    def forward(self, images):
        return images.flip(2) if self.sample_uniform(self.generator) < 0.001 else images


RANDOM_LAYERS = {
    "torchvision": lambda: transforms.RandomVerticalFlip(0.001),
    "NumPy": lambda: RareFlip(None, lambda _: np.random.rand()),
    "Python": lambda: RareFlip(None, lambda _: random.random()),
    "own torch generator": lambda: RareFlip(torch.Generator(), lambda own: torch.rand((), generator=own)),
    "own NumPy generator": lambda: RareFlip(np.random.default_rng(0), lambda own: own.random()),
}


@pytest.mark.parametrize("name", RANDOM_LAYERS)
def test_rare_randomness_is_detected_and_never_certified(name):
    model = nn.Sequential(RANDOM_LAYERS[name](), build_linear_model())
    assert build_profile(model).is_random
    for job in CERTIFICATION_JOBS:
        with pytest.raises(feint.InputError, match="no bounds"):
            JOBS[job](model, (sample_images(), [0] * 6))


def test_a_generator_that_cannot_be_watched_is_found_by_repeats():
    generator = random.Random(0)
    model = nn.Sequential(RareFlip(None, lambda _: generator.random() / 50), build_linear_model())
    with pytest.raises(feint.InputError, match="random"):
        feint.certify(model, sample_images(), eps=0.001)


@parametrize_jobs_except(*CERTIFICATION_JOBS)
def test_numpy_draws_follow_the_seed_and_leave_the_global_state(job):
    model = WrappedModel(build_linear_model(), lambda net, x: net(x + float(np.random.normal(0, 0.01))))
    data, state = (sample_images(4), [0] * 4), np.random.get_state()
    first, second = (compute_job_output(job, model, data) for _ in range(2))
    assert torch.equal(first, second)
    np.testing.assert_equal(np.random.get_state(), state)


BATCH_DEPENDENT_MODELS = {
    "BatchNorm": lambda net: nn.Sequential(nn.BatchNorm2d(1, track_running_stats=False), net),
    "batch maximum": lambda net: WrappedModel(net, lambda net, x: net(x / x.max())),
    "batch mean": lambda net: WrappedModel(net, lambda net, x: net(x - x.mean(0) / 2)),
}


@parametrize_jobs_except(*TRAINING, "query")
def test_a_batch_dependent_model_is_refused(job):
    for build in BATCH_DEPENDENT_MODELS.values():
        with pytest.raises(feint.InputError, match="max_batch_size=1"):
            JOBS[job](build(build_linear_model()), (sample_images(), [0] * 6))


@pytest.mark.parametrize("name", BATCH_DEPENDENT_MODELS)
def test_successes_hold_on_single_images_with_max_batch_size_one(name):
    net, images = BATCH_DEPENDENT_MODELS[name](build_linear_model()), sample_images()
    result = feint.attack(feint.Classifier(net, max_batch_size=1), images, eps=0.1)
    assert result.success.all()
    for original, adversarial in zip(images, result.images, strict=True):
        assert net(original[None]).argmax() != net(adversarial[None]).argmax()


def compute_without_gradient(context):
    def run(net, images):
        with context():
            return net(images)

    return run


HIDDEN_BRANCHES = {
    "no_grad": (compute_without_gradient(torch.no_grad), GradientStatus.EXACT),
    "inference_mode": (compute_without_gradient(torch.inference_mode), GradientStatus.EXACT),
    "detach": (lambda net, x: net(x).detach(), GradientStatus.EXACT),
    "data": (lambda net, x: net(x.data), GradientStatus.EXACT),
    "NumPy": (call_through_numpy, GradientStatus.INEXACT),
}


@pytest.mark.parametrize("name", HIDDEN_BRANCHES)
def test_the_audit_is_exact_where_one_branch_hides_its_gradient(name):
    nets, images = nn.ModuleList(build_linear_model(seed=seed) for seed in (1, 2)), sample_images(8)
    run_hidden, expected_status = HIDDEN_BRANCHES[name]
    model = WrappedModel(nets, lambda nets, x: nets[0](x) + run_hidden(nets[1], x))
    weight = (nets[0][1].weight + nets[1][1].weight).detach()
    logits = model(images).detach()
    top, labels = logits.max(1)
    distances = (top[:, None] - logits) / (weight[labels, None] - weight).abs().sum(2)
    distances = distances.nan_to_num(torch.inf).amin(1)
    eps = float(distances.sort().values[5]) * 1.002
    assert build_profile(model).gradient_status is expected_status
    assert torch.equal(feint.audit(model, (images, labels), eps=eps).robust, distances > eps)


def test_a_straight_through_estimator_is_kept():
    model = WrappedModel(
        build_linear_model(), lambda net, x: net(x + ((x * 255 + 0.5).byte() / 255 - x).detach())
    )
    assert not build_profile(model).recovers_gradients
    assert feint.attack(model, sample_images(), eps=0.1).success.all()


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("job", GRADIENT_JOBS)
@pytest.mark.parametrize("image_count", [2, 6])
def test_a_job_that_needs_gradients_refuses_a_model_without_any(job, image_count):
    net, images = build_linear_model(), sample_images(image_count)
    for run in (
        call_through_numpy,
        lambda net, x: net(x + (x - x).sqrt()),
        lambda net, x: checkpoint(net, x * 1, use_reentrant=True),
    ):
        with pytest.raises(feint.InputError, match="has no gradients"):
            JOBS[job](WrappedModel(net, run), (images, net(images).argmax(1)))


@pytest.mark.parametrize("job", ["classify", "evaluate", "train", "query"])
def test_a_job_that_needs_no_gradient_asks_for_none(job):
    net, images = build_linear_model(), sample_images()
    data = images, net(images).argmax(1)
    model = WrappedModel(net, lambda net, x: net(torch.from_numpy(x.numpy())))
    torch.testing.assert_close(compute_job_output(job, model, data), compute_job_output(job, net, data))


ORDINARY_MODELS = {
    "function": lambda net: lambda images: net(images),
    "bound method": lambda net: net.forward,
    "fixed batch size": lambda net: WrappedModel(net, lambda net, x: net[1](x.reshape(1, -1))),
    "torch.export": lambda net: torch.export.export(
        net, (sample_images(),), dynamic_shapes=({0: torch.export.Dim.AUTO},)
    ).module(),
    "TorchScript": lambda net: torch.jit.trace(net, sample_images()),
    "nested Classifier": lambda net: feint.Classifier(feint.Classifier(net)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", ORDINARY_MODELS)
def test_ordinary_models_give_the_results_of_the_plain_module(name):
    net, images = build_linear_model(), sample_images()
    data, model = (images, net(images).argmax(1)), ORDINARY_MODELS[name](net)
    for job in ("classify", "evaluate", "attack", "universal", "patch", "query", "audit"):
        if (name, job) == ("fixed batch size", "query"):  # it has no queries to spare for a profile
            model = feint.Classifier(model, max_batch_size=1)
        torch.testing.assert_close(
            compute_job_output(job, model, data), compute_job_output(job, net, data), atol=2e-3, rtol=0
        )


def test_a_module_behind_a_function_is_run_in_eval_mode_and_restored():
    net = nn.Sequential(nn.BatchNorm2d(1), build_linear_model()).train()
    state = copy.deepcopy(net.state_dict())
    assert not feint.attack(lambda images: net(images), sample_images(), eps=0.1).notes
    assert net.training
    torch.testing.assert_close(net.state_dict(), state)


def test_a_pruned_module_can_be_copied():
    net, images = build_linear_model(), sample_images()
    prune.l1_unstructured(net[1], "weight", 0.5)
    assert torch.equal(copy_module(net)(images), net(images))


@parametrize_jobs_except("query")
def test_normalization_mistakes_are_refused(job):
    net, data = build_linear_model(), (sample_images(), [0] * 6)
    with pytest.raises(feint.InputError, match="Divide both by 255"):
        JOBS[job](feint.Classifier(net, mean=33.3, std=78.6), data)
    for inner in (feint.Classifier(net, mean=0.5), nn.Sequential(transforms.Normalize(0.5, 0.2), net)):
        with pytest.raises(feint.InputError, match="normalized twice"):
            JOBS[job](feint.Classifier(inner, mean=0.5, std=0.2), data)


def test_the_audit_refuses_one_eps_per_image():
    with pytest.raises(feint.InputError, match="per-image eps"):
        feint.audit(build_linear_model(), sample_images(), eps=torch.full((6,), 0.1))
