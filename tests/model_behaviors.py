"""Behaviors of real models besides returning plain logits."""

from types import SimpleNamespace

from torch import nn


class WrappedModel(nn.Module):
    def __init__(self, net, run):
        super().__init__()
        self.net, self.run = net, run

    def forward(self, x):
        return self.run(self.net, x)


BEHAVIORS = {
    "softmax": lambda net, x: (20 * net(x)).softmax(1),
    "log-softmax": lambda net, x: net(x).log_softmax(1),
    "object": lambda net, x: SimpleNamespace(logits=net(x)),
    "tuple": lambda net, x: (net(x), x),
    "logits × 1000": lambda net, x: 1000 * net(x),
    "logits ÷ 1000": lambda net, x: net(x) / 1000,
    "control flow": lambda net, x: net(x) if x.sum() > -1 else -net(x),
    "view": lambda net, x: net[5:](net[:4](x).contiguous().view(len(x), -1)),
    "in place": lambda net, x: net(x.mul_(2) / 2),
    "clamping": lambda net, x: net(x.clamp(0, 1)),
    "mapping": lambda net, x: {"logits": net(x), "features": x},
    "squeeze": lambda net, x: net(x).squeeze(),
    "rounding": lambda net, x: net((x * 255).round() / 255),
}
