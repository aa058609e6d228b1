"""Bounds are sound on any network that is accepted, and exact on a linear one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from custom_components import L1
from hypothesis import given, settings
from hypothesis import strategies as st
from model_behaviors import BEHAVIORS, WrappedModel
from torch import nn

import feint
from feint.certification.graph import Ball
from feint.certification.tracing import trace_checked_graph
from feint.threat_models import L2, THREAT_MODELS

CLASS_COUNT = 4


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 3, padding="same"), nn.BatchNorm2d(3)

    def forward(self, x):
        out = self.norm(self.conv(F.relu(self.conv(x))))
        out += x
        return out.relu_()


BLOCKS = [
    lambda: nn.Conv2d(3, 3, 3, padding=1),
    lambda: nn.Conv2d(3, 3, 2, stride=2, padding=1, bias=False),
    lambda: nn.Conv2d(3, 3, 3, padding=2, dilation=2, groups=3),
    lambda: nn.BatchNorm2d(3),
    lambda: nn.ReLU(inplace=True),
    lambda: nn.ReLU6(),
    lambda: nn.Hardtanh(-0.2, 0.3),
    lambda: nn.MaxPool2d(3, 2, padding=1),
    lambda: nn.MaxPool2d((2, 1), ceil_mode=True),
    lambda: nn.AvgPool2d(3, 1, padding=1, count_include_pad=False),
    lambda: nn.AdaptiveAvgPool2d((3, 4)),
    lambda: nn.AdaptiveMaxPool2d(1),
    lambda: nn.ZeroPad2d((1, 0, 0, 2)),
    lambda: nn.Dropout(),
    lambda: WrappedModel(None, lambda _, x: 1 - x * torch.tensor([2.0, -1, 0.5])[:, None, None] / 3),
    lambda: WrappedModel(None, lambda _, x: x + x),
    Residual,
]


def build_random_network(blocks, seed):
    torch.manual_seed(seed)
    body = nn.Sequential(*(block() for block in blocks), nn.Flatten()).eval()
    width = body(torch.rand(1, 3, 7, 6)).shape[1]
    net = nn.Sequential(body, nn.Linear(width, 6), nn.ReLU(), nn.Linear(6, CLASS_COUNT))
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight.data, layer.bias.data, layer.running_mean):
                tensor.normal_()
            layer.running_var.uniform_(0.2, 2)
    return feint.Classifier(net, mean=[0.4, 0.5, 0.6], std=0.25).eval()


def generate_points(ball, model, slopes):
    """Return random points, boundary points, and the iterates of an attack that lowers `slopes · logits`."""
    images, threat_model = ball.images, ball.threat_model
    radius = torch.full((len(images),), ball.eps)
    inside = [threat_model.sample_perturbation(images.shape, torch.default_generator) for _ in range(6)]
    deltas = [ball.eps * delta for delta in (*inside, *map(threat_model.compute_steepest_direction, inside))]
    for step in range(12):
        delta = threat_model.project_perturbation(deltas[-1].clone(), radius, images).requires_grad_()
        (gradient,) = torch.autograd.grad((model(images + delta) * slopes).sum(), delta)
        deltas.append(
            delta.detach() - ball.eps / (1 + step) * threat_model.compute_steepest_direction(gradient)
        )
    return [
        (images + threat_model.project_perturbation(delta, radius, images)).clamp(0, 1) for delta in deltas
    ]


@pytest.mark.parametrize("norm", ["linf", "l2"])
@given(
    blocks=st.lists(st.sampled_from(BLOCKS), max_size=5),
    seed=st.integers(0, 1000),
    eps=st.sampled_from([1e-9, 0.003, 0.05, 0.4]),
)
def test_no_sampled_or_attacked_point_leaves_its_bounds(norm, blocks, seed, eps):
    model = build_random_network(blocks, seed)
    images = (torch.rand(8, 3, 7, 6) * 1.4 - 0.2).clamp(0, 1)
    labels = torch.arange(8) % CLASS_COUNT
    competing_classes = (labels + torch.randint(1, CLASS_COUNT, (8,))) % CLASS_COUNT
    ball, graph = Ball(images, THREAT_MODELS[norm], eps), trace_checked_graph(model, images)
    with torch.no_grad():
        intervals = graph.propagate_intervals(ball.add_rounding_error())
        margins = graph.compute_interval_margins(intervals, labels)
        fixed, adaptive = (
            graph.compute_linear_margins(ball.add_rounding_error(), intervals, labels, competing_classes, b)
            for b in (False, True)
        )
        linear_margins = fixed.maximum(adaptive)
    certified_margins = feint.certify(model, (images, labels), eps=eps, norm=norm).margin
    slopes = F.one_hot(labels, CLASS_COUNT) - F.one_hot(competing_classes, CLASS_COUNT)
    logits = model(torch.cat(generate_points(ball, model, slopes))).detach().double().view(-1, 8, CLASS_COUNT)
    assert (intervals[-1].lower <= logits).all()
    assert (logits <= intervals[-1].upper).all()
    actual_margins = (logits[:, range(8), labels, None] - logits).amin(0)
    assert (margins <= actual_margins).all()
    assert (linear_margins <= actual_margins[range(8), competing_classes]).all()
    assert (certified_margins <= actual_margins.scatter(1, labels[:, None], torch.inf).amin(1)).all()
    if eps == 1e-9:  # the bounds are tight as well as sound
        assert linear_margins == pytest.approx(actual_margins[range(8), competing_classes], abs=0.05)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@settings(max_examples=6)
@given(seed=st.integers(0, 1000), depth=st.integers(1, 3))
def test_bounds_are_exact_on_a_linear_model(norm, seed, depth):
    torch.manual_seed(seed)
    layers = [nn.Linear(12, 12) for _ in range(depth - 1)]
    net = nn.Sequential(nn.Flatten(), *layers, nn.Linear(12, 3))
    image = torch.rand(1, 1, 3, 4) * 0.2 + 0.4
    net[-1].bias.data -= net(image)[0].detach() - torch.tensor([0.02, 0, -0.01])
    weights = torch.autograd.functional.jacobian(net, image).view(3, 12)
    dual_norms = (weights[0] - weights[1:]).norm(p=1 if norm == "linf" else 2, dim=1)
    exact = float((torch.tensor([0.02, 0.03]) / dual_norms).min())
    assert exact < 0.4  # or the range of the pixels would matter
    assert feint.certify(net, (image, [0]), eps=exact * 0.99, norm=norm).certified.item()
    assert not feint.certify(net, (image, [0]), eps=exact * 1.001, norm=norm).certified.item()
    graph, labels = trace_checked_graph(feint.Classifier(net), image), torch.zeros(2, dtype=torch.long)
    ball = Ball(image.repeat(2, 1, 1, 1), THREAT_MODELS[norm], 0.3).add_rounding_error()
    with torch.no_grad():
        bounds = graph.compute_linear_margins(
            ball, graph.propagate_intervals(ball), labels, torch.tensor([1, 2]), False
        )
    assert bounds.tolist() == pytest.approx(
        (torch.tensor([0.02, 0.03]) - 0.3 * dual_norms).tolist(), abs=2e-4
    )


@pytest.mark.parametrize(
    ("norm", "max_increase"), [("linf", 0.1 + 0.3), ("l2", 0.1 + (0.3**2 - 0.1**2) ** 0.5)]
)
def test_bounds_use_the_pixel_range(norm, max_increase):
    net = nn.Sequential(nn.Flatten(), nn.Linear(2, 1))
    net[1].weight.data.fill_(1)
    net[1].bias.data.fill_(-1.2)
    result = feint.certify(net, (torch.tensor([[[[0.9, 0.2]]]]), [0]), eps=0.3, norm=norm)
    assert result.margin.item() == pytest.approx(0.1 - max_increase, abs=1e-4)


def test_bounds_include_float32_rounding():
    """In exact arithmetic class 0 has a margin of 0.5 everywhere. In float32 the large bias absorbs it."""
    net = nn.Sequential(nn.Flatten(), nn.Linear(1, 1), nn.Linear(1, 2))
    net[1].weight.data.fill_(1)
    net[1].bias.data.fill_(2.0**26)
    net[2].weight.data = torch.tensor([[0.0], [-1.0]])
    net[2].bias.data = torch.tensor([-0.25, 2.0**26])
    image = torch.full((1, 1, 1, 1), 0.75)
    assert copy.deepcopy(net).double()(image.double()).argmax() == 0
    assert net(image).argmax() == 1
    assert not feint.certify(net, (image, [0]), eps=1e-6).certified.item()


def test_linear_bounds_certify_more_than_intervals(net, test_digits):
    data = test_digits[:40]
    graph = trace_checked_graph(feint.Classifier(net), data.images)
    with torch.no_grad():
        intervals = graph.propagate_intervals(
            Ball(data.images, THREAT_MODELS["linf"], 0.003).add_rounding_error()
        )
        by_intervals = (graph.compute_interval_margins(intervals, data.labels) >= 0).all(1)
    certified = feint.certify(net, data, eps=0.003).certified
    assert certified[by_intervals].all()
    assert certified.sum() > by_intervals.sum() + 5


@pytest.fixture(scope="module")
def expected_certified(tiny_net, test_digits):
    certified = feint.certify(tiny_net, test_digits[:60], eps=0.02).certified
    assert 10 < certified.sum() < 55
    return certified


@pytest.mark.parametrize("behavior", sorted(set(BEHAVIORS) - {"control flow", "rounding"}))
def test_certificates_are_independent_of_model_behavior(behavior, expected_certified, tiny_net, test_digits):
    model = WrappedModel(tiny_net, BEHAVIORS[behavior]).eval()
    assert (feint.certify(model, test_digits[:60], eps=0.02).certified != expected_certified).sum() <= 1


def modify_aliased_view(net, x):
    flat = x.flatten(1)
    x.mul_(-1)
    return net(flat.view(-1, 1, 28, 28))


def insert_layer(layer):
    return lambda net: nn.Sequential(net[:3], layer, net[3:])


def wrap_forward(run):
    return lambda net: WrappedModel(net, run)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (insert_layer(nn.GELU()), r"GELU \(layer 1\)"),
        (insert_layer(nn.Sigmoid()), "Sigmoid"),
        (insert_layer(nn.GroupNorm(2, 8)), "GroupNorm"),
        (insert_layer(nn.Softmax(1)), "Softmax"),
        (insert_layer(nn.BatchNorm2d(8, track_running_stats=False)), "other images in its batch"),
        (insert_layer(nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect")), "Conv2d.*anything but zeros"),
        (lambda net: nn.Sequential(net, nn.Softmax(1), nn.Linear(10, 10)), "Softmax.*before the last"),
        (wrap_forward(BEHAVIORS["control flow"]), "WrappedModel.*sum"),
        (wrap_forward(BEHAVIORS["rounding"]), "round"),
        (wrap_forward(lambda net, x: net(x * x)), "mul"),
        (wrap_forward(lambda net, x: net(torch.from_numpy(x.detach().numpy()))), "numpy"),
        (wrap_forward(lambda net, x: net(x - x.mean(0))), "other images in its batch"),
        (wrap_forward(lambda net, x: net(F.dropout(x))), "random"),
        (wrap_forward(lambda net, x: net(x + 0.1 * torch.randn(28, 28))), "random"),
        (wrap_forward(modify_aliased_view), "in place"),
        (lambda net: torch.jit.trace(net, torch.rand(2, 1, 28, 28)), "TorchScript"),
        (lambda net: copy.deepcopy(net).bfloat16(), "bfloat16"),
    ],
)
def test_unsupported_operation_is_refused_by_name(build, message, tiny_net, test_digits):
    with pytest.raises(feint.InputError, match=message):
        feint.certify(build(tiny_net), test_digits[:4], eps=0.01)


class ScaledL2(L2):
    """Its ball is ten times as large as the one that the inherited bound covers."""

    name = "scaled"

    def compute_norm(self, delta):
        return super().compute_norm(delta) / 10


@pytest.mark.parametrize("threat_model", [L1(), ScaledL2(), THREAT_MODELS["l1"]])
def test_threat_model_without_bounds_is_refused_by_name(threat_model, tiny_net, test_digits):
    with pytest.raises(feint.InputError, match=f"no sound bound for the norm {threat_model.name}"):
        feint.certify(tiny_net, test_digits[:4], eps=0.01, norm=threat_model)


def test_forward_hook_is_part_of_the_bounds(tiny_net, test_digits):
    model = copy.deepcopy(tiny_net)
    model[-1].register_forward_hook(lambda _, inputs, output: -output)
    assert not feint.certify(model, test_digits[:20], eps=0.001).certified.any()


def test_unlabeled_data_gives_certified_stability(tiny_net, test_digits):
    result = feint.certify(tiny_net, test_digits.images[:20], eps=0.001)
    assert list(result.compute_metrics()) == ["certified_stability", "classes"]
    assert "accuracy" not in result.finding()
