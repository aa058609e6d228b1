"""Capture at the level of ATen operators, against autograd on the model as it was written."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms import Normalize, v2

import feint
from feint.execution.backends.tuned import TunedNetwork
from feint.execution.evaluator import open_evaluator
from feint.models.outputs import select_scores

SIZE = 16


def create_cnn():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 5),
    )


class Wrapped(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.net, self.run = create_cnn(), run

    def forward(self, x):
        return self.run(self, x)


def check_input(self, x):
    if x.ndim != 4 or x.shape[1] != 3 or x.min() < 0 or not torch.isfinite(x).all():
        raise ValueError
    return self.net(x)


def write_into_zeros(self, x):
    padded = torch.zeros(len(x), 3, SIZE + 2, SIZE + 2)
    padded[:, :, 1:-1, 1:-1] = x
    return self.net(padded)


def modify_a_view(self, x):
    x[:, 0] -= 0.5
    return self.net(x)


def create_hooked():
    net = create_cnn()
    net[2].register_forward_hook(lambda module, inputs, output: 2 * output)
    return net


def create_hf_vit():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=SIZE, patch_size=4, num_labels=5, **sizes)
    return transformers.ViTForImageClassification(config)


def create_torchvision_vit():
    net = torchvision.models.VisionTransformer(SIZE, 4, 1, 2, 8, 8, num_classes=5)
    nn.init.normal_(net.heads.head.weight)
    return net


CAPTURED = {
    "Normalize": lambda: nn.Sequential(Normalize([0.4, 0.5, 0.6], [0.2] * 3), create_cnn()),
    "v2.Normalize": lambda: nn.Sequential(v2.Normalize([0.4, 0.5, 0.6], [0.2] * 3), create_cnn()),
    "input check": lambda: Wrapped(check_input),
    "views": lambda: Wrapped(
        lambda self, x: self.net(x.view(x.size(0) * 3, SIZE, -1).view(-1, 3, SIZE, SIZE))
    ),
    "flip average": lambda: Wrapped(lambda self, x: sum(self.net(torch.cat([x, x.flip(3)])).chunk(2))),
    "scratch tensor": lambda: Wrapped(write_into_zeros),
    "in-place view": lambda: Wrapped(modify_a_view),
    "softmax": lambda: nn.Sequential(create_cnn(), nn.Softmax(1)),
    "hook": create_hooked,
    "standardized weights": lambda: nn.Sequential(timm.layers.ScaledStdConv2d(3, 3, 3), create_cnn()),
    "function": lambda: feint.Classifier(lambda x, net=create_cnn().eval(): net(x)),  # noqa: B008
    "timm ViT": lambda: timm.models.VisionTransformer(SIZE, 4, 3, 5, embed_dim=8, depth=2, num_heads=2),
    "torchvision ViT": create_torchvision_vit,
    "Transformers ViT": create_hf_vit,
}


def compute_gradient(net, images):
    images = images.clone().requires_grad_()
    scores = select_scores(net(images.clone()))
    return scores.detach(), torch.autograd.grad(scores[:, 0].sum(), images)[0]


@pytest.mark.parametrize("name", CAPTURED)
def test_the_graph_holds_at_every_batch_size(name):
    torch.manual_seed(0)
    net = CAPTURED[name]().eval()
    with open_evaluator(net, torch.rand(4, 3, SIZE, SIZE)) as evaluator:
        backend = evaluator.get_backend()
    assert backend.description == "tuned"
    for count in (1, 7):
        images = torch.rand(count, 3, SIZE, SIZE)
        actual = compute_gradient(backend.tuned.graph_module, images)
        torch.testing.assert_close(actual, compute_gradient(net, images), atol=1e-5, rtol=1e-3)


def count_calls(self, x):
    self.net[1].num_batches_tracked += 1
    return self.net(x)


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda self, x: torch.cat([self.net(image[None]) for image in x]), "depend on the batch size"),
        (lambda self, x: self.net(x) * (x.max().item() < 2), "reads numbers"),
        (lambda self, x: self.net(x) + 0 * len(x.nonzero()), "shapes depend"),
        (count_calls, "modifies its own tensors"),
    ],
)
def test_a_model_without_a_graph_runs_as_it_is_and_says_why(run, reason):
    net, images = Wrapped(run).eval(), torch.rand(4, 3, SIZE, SIZE)
    with open_evaluator(net, images) as evaluator:
        actual = evaluator.compute_input_gradient(images, lambda logits, _: logits[:, 0])
    assert reason in evaluator.backend.description
    torch.testing.assert_close(actual, compute_gradient(net, images), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "run",
    [
        lambda self, x: self.net(x.mul_(2)) if x.mul_(0.5).mean() < 0.4 else -self.net(x),
        lambda self, x: torch.cat([self.net(part) for part in x.split(5)]),
    ],
    ids=["branch", "chunks"],
)
def test_a_batch_outside_the_graph_runs_on_the_model(run):
    net, images = Wrapped(run).eval(), 0.9 + 0.1 * torch.rand(7, 3, SIZE, SIZE)
    tuned = TunedNetwork(net, images / 4)
    torch.testing.assert_close(compute_gradient(tuned, images), compute_gradient(net, images))


def test_the_last_block_computes_only_the_class_token():
    net = timm.models.VisionTransformer(SIZE, 2, 3, 5, embed_dim=64, depth=1, num_heads=2).eval()
    images, flops = torch.rand(1, 3, SIZE, SIZE), []
    for network in (net, TunedNetwork(net, images)):
        with FlopCounterMode(display=False) as counter:
            network(images)
        flops.append(counter.get_total_flops())
    assert flops[1] < 0.4 * flops[0]


def test_refreshed_constants_follow_the_weights():
    net = nn.Sequential(
        nn.BatchNorm2d(3), nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 3, 1)), create_cnn()
    )
    images = torch.rand(2, 3, SIZE, SIZE)
    tuned = TunedNetwork(net.eval(), images)
    for tensor in (*net.parameters(), net[0].running_var):
        tensor.data.mul_(1.5)
    tuned.refresh_weights()
    actual = compute_gradient(tuned.graph_module, images)
    torch.testing.assert_close(actual, compute_gradient(net, images), atol=1e-5, rtol=1e-3)
