"""Every spelling of a covered operation gets sound and tight bounds, on the outputs that users see."""

import operator

import pytest
import torch
import torch.nn.functional as F
from model_behaviors import WrappedModel
from torchvision import transforms
from torchvision.transforms import v2

import feint
from feint.certification.graph import Ball, UnsupportedModelError
from feint.certification.tracing import trace_checked_graph
from feint.threat_models import THREAT_MODELS

CONSTANT = torch.tensor([0.3, -1.5, 2.0]).view(3, 1, 1)
MEAN, STD = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.3, 0.4])
MATRIX = torch.linspace(-1, 1, 4 * 48).cos().view(4, 48) * torch.linspace(-1, 1, 48)
KERNEL = MATRIX.flatten()[:24].view(2, 3, 2, 2)

# Each maps [N, 3, 4, 4] images to features. Augmented assignment needs a statement, hence `operator`.
OPERATIONS = {
    "tensor - x": lambda x: CONSTANT - x,
    "scalar - x": lambda x: 1 - x,
    "0-d tensor - x": lambda x: torch.tensor(2) - x,
    "tensor * x": lambda x: CONSTANT * x,
    "add alpha": lambda x: torch.add(CONSTANT, x, alpha=-3),
    "add keywords": lambda x: torch.add(other=CONSTANT, input=x, alpha=2),
    "subtract alpha": lambda x: torch.subtract(CONSTANT, other=x, alpha=2),
    "rsub alpha": lambda x: torch.rsub(x, CONSTANT, alpha=2),
    "rsub reflected": lambda x: torch.rsub(CONSTANT, x, alpha=2),
    "difference of branches": lambda x: x - (2 * x - 1).relu(),
    "weighted branches": lambda x: torch.add(x, other=(x - 0.5).relu(), alpha=-4),
    "augmented assignment": lambda x: operator.itruediv(operator.imul(operator.isub(x, 0.2), CONSTANT), 3),
    "in-place aliases": lambda x: x.subtract_(CONSTANT).multiply_(2).divide_(CONSTANT).negative_(),
    "multiply keywords": lambda x: torch.multiply(other=x, input=CONSTANT),
    "true_divide": lambda x: torch.true_divide(+x, CONSTANT).div(2, rounding_mode=None),
    "broadcast constant": lambda x: x[:, :1] - CONSTANT,
    "new_tensor": lambda x: x - x.new_tensor([0.1, 0.2, 0.3]).view(3, 1, 1),
    "clamp_min": lambda x: x.clamp_min(0.5),
    "clamp_max": lambda x: torch.clamp_max(x, max=0.5),
    "in-place clamps": lambda x: x.clamp_min_(0.2).clamp_max_(0.9).clip_(max=0.7),
    "clamp to 0-d tensors": lambda x: torch.clamp(input=x, min=torch.tensor(0.3), max=torch.tensor(0.6)),
    "in-place activations": lambda x: torch.relu_(F.hardtanh_(x, 0.1, 0.8) - 0.4),
    "mean axis": lambda x: x.mean(axis=(2, 3)),
    "mean keywords": lambda x: torch.mean(input=x, axis=-1, keepdims=True, dtype=torch.float32),
    "sum": lambda x: x.sum([1, 3]),
    "conv2d keywords": lambda x: F.conv2d(weight=KERNEL, input=x, padding="valid"),
    "linear keywords": lambda x: F.linear(input=x.flatten(1), weight=MATRIX),
    "mm": lambda x: torch.mm(x.flatten(1), mat2=MATRIX.T),
    "linalg.matmul": lambda x: torch.linalg.matmul(x.flatten(1), MATRIX.T),
    "torch.batch_norm": lambda x: torch.batch_norm(x, -STD, STD, MEAN, STD, False, 0.1, 1e-5, False),
    "torch.max_pool2d": lambda x: torch.max_pool2d(input=x, kernel_size=[2]),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, (None, 2)),
    "avg_pool2d keywords": lambda x: F.avg_pool2d(input=x, kernel_size=2, divisor_override=3),
    "avg_pool1d": lambda x: F.adaptive_avg_pool1d(F.avg_pool1d(x.flatten(2), 2), 3),
    "dropouts": lambda x: F.dropout(torch.dropout(F.alpha_dropout(x), 0.5, False), p=0.0),
    "in-place reshapes": lambda x: x.mean(3, keepdim=True).squeeze_(3).unsqueeze_(1).mean(2),
    "view_as": lambda x: x.flatten(1).relu().view_as(x).type(x.type()),
    "permutations": lambda x: torch.permute(x, (0, 2, 3, 1)).swapaxes(1, 3).moveaxis(1, -1),
    "slices": lambda x: x[:, 1:, ::2][..., 0, None],
    "Normalize": transforms.Normalize(MEAN.tolist(), STD.tolist()),
    "Normalize in place": transforms.Normalize(MEAN.tolist(), STD.tolist(), inplace=True),
    "v2.Normalize": v2.Normalize(MEAN.tolist(), STD.tolist()),
}


def wrap_function(function, **options):
    return feint.Classifier(WrappedModel(None, lambda _, x: function(x)), **options).eval()


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_bounds_contain_adversarial_points_and_converge_to_the_output(operation, norm):
    generator, threat_model, eps = torch.Generator().manual_seed(0), THREAT_MODELS[norm], 0.05
    images = 0.1 + 0.8 * torch.rand(16, 3, 4, 4, generator=generator)
    weight = torch.randn(2, OPERATIONS[operation](images.clone())[0].numel(), generator=generator)
    model = wrap_function(lambda x: F.linear(OPERATIONS[operation](x.clone()).flatten(1), weight))
    graph, labels = trace_checked_graph(model, images), torch.zeros(16, dtype=torch.long)

    def compute_margin(points):
        return model(points) @ torch.tensor([1.0, -1.0])

    def compute_lower_bound(radius):
        ball = Ball(images, threat_model, radius).add_rounding_error()
        intervals = graph.propagate_intervals(ball)
        linear_bound = graph.compute_linear_margins(ball, intervals, labels, labels + 1, True)
        return graph.compute_interval_margins(intervals, labels)[:, 1].maximum(linear_bound)

    (gradient,) = torch.autograd.grad(compute_margin(points := images.clone().requires_grad_()).sum(), points)
    assert (
        compute_lower_bound(eps)
        <= compute_margin(images - eps * threat_model.compute_steepest_direction(gradient))
    ).all()
    torch.testing.assert_close(compute_lower_bound(1e-9).float(), compute_margin(images), rtol=0, atol=5e-3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: CONSTANT / x, "div"),
        (lambda x: x.div(0.1, rounding_mode="floor"), "rounding_mode"),
        (lambda x: x.clamp_min(CONSTANT), "bound per element"),
        (lambda x: x.clamp_min(x), "clamp_min"),
        (lambda x: x.mean(axis=0), "across the batch"),
        (lambda x: x.transpose(0, 1), "moves the batch axis"),
        (lambda x: x[:, [0, 0]], "list or tensor"),
        (lambda x: x[:8], "batch axis"),
        (lambda x: x.new_tensor(x), "new_tensor"),
        (lambda x: x.view(torch.float64), "float64"),
        (lambda x: F.avg_pool2d(x, 2, divisor_override=-4), "divisor_override"),
        (lambda x: torch.dropout(x, 0.5, True), "stays on"),
        (lambda x: torch.batch_norm(x, None, None, None, None, True, 0.1, 1e-5, False), "each batch"),
        (lambda x: x.flatten(1).softmax(axis=0), "not over all classes"),
        (lambda x: x.mean((1, 2, 3))[:, None].softmax(1), "not over all classes"),
        (lambda x: x.flatten(1).softmax(1).to(torch.half), "float16"),
        (lambda x: x.flatten(1).softmax(1).clamp_max(0.01), "before the last layer"),
    ],
)
def test_unbounded_form_of_covered_operation_is_refused(function, message):
    with pytest.raises(UnsupportedModelError, match=message):
        trace_checked_graph(wrap_function(lambda x: function(x).flatten(1)), torch.rand(2, 3, 4, 4))


def compute_logit(images):
    """Positive where the mean pixel exceeds 0.5."""
    return 10 * images.mean((1, 2, 3))[:, None] - 5


def compute_two_logits(images):
    return F.linear(compute_logit(images), torch.tensor([[-1.0], [1.0]]))


def compute_clamped_probability(images):
    return (compute_logit(images) / 4 + 0.5).clamp(0.01, 0.99)


GRAY_IMAGES = torch.tensor([0.3, 0.45, 0.55, 0.7]).view(4, 1, 1, 1).repeat(1, 1, 4, 4)
GRAY_LABELS = [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("function", "output"),
    [
        (compute_logit, None),
        (lambda x: compute_logit(x)[:, 0], "logits"),
        (lambda x: compute_logit(x).sigmoid().squeeze(1), None),
        (lambda x: compute_logit(x).sigmoid_(), None),
        (lambda x: torch.special.expit(100 * compute_logit(x)), "probabilities"),
        (lambda x: torch.softmax(100 * compute_two_logits(x), axis=-1).float(), None),
        (lambda x: torch.special.log_softmax(compute_two_logits(x)[..., None], 1).flatten(1), None),
    ],
)
def test_binary_model_is_certified_against_its_own_decision_threshold(function, output):
    certificate = feint.certify(wrap_function(function, output=output), (GRAY_IMAGES, GRAY_LABELS), eps=0.1)
    assert certificate.certified.tolist() == [True, False, False, True]


def test_declared_probability_is_bounded_against_one_half():
    graph = trace_checked_graph(
        wrap_function(compute_clamped_probability, output="probabilities"), GRAY_IMAGES
    )
    intervals = graph.propagate_intervals(Ball(GRAY_IMAGES, THREAT_MODELS["linf"], 0.1).add_rounding_error())
    assert graph.compute_interval_margins(intervals, torch.tensor(GRAY_LABELS)).sum(
        1
    ).tolist() == pytest.approx([0.25, -0.125, -0.125, 0.25], abs=1e-4)


def test_single_output_without_sigmoid_is_not_bounded_as_logit():
    with pytest.raises(UnsupportedModelError, match='output="probabilities"'):
        trace_checked_graph(wrap_function(compute_clamped_probability), GRAY_IMAGES)


def test_saturated_sigmoids_are_not_certified():
    model = wrap_function(lambda x: (compute_two_logits(x) + 40).sigmoid(), task="multiclass")
    assert model(GRAY_IMAGES[3:]).argmax() == 0  # both outputs are 1.0, although logit 1 is larger
    with pytest.raises(feint.InputError, match="sigmoid"):
        feint.certify(model, (GRAY_IMAGES[3:], [1]), eps=0.01)


@pytest.mark.parametrize("activation", [torch.softmax, torch.log_softmax])
def test_margin_that_softmax_rounds_to_a_tie_is_not_certified(activation):
    model = wrap_function(lambda x: activation(1e-9 * compute_two_logits(x), 1))
    assert model(GRAY_IMAGES[3:]).argmax() == 0
    assert not feint.certify(model, (GRAY_IMAGES[3:], [1]), eps=0.01).certified.any()
