"""A `Sequential` of standard layers as JSON, so that a saved model opens without its source code."""

import functools
import inspect
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from feint.io.records import serialize_record
from feint.models.state_keys import REPARAMETRIZATION_HOOKS

LAYERS: dict[str, Any] = {
    name: getattr(nn, name)
    for name in """
        Conv2d Linear BatchNorm1d BatchNorm2d GroupNorm LayerNorm MaxPool2d AvgPool2d AdaptiveAvgPool2d
        AdaptiveMaxPool2d ZeroPad2d Flatten Identity Dropout Dropout2d ReLU ReLU6 LeakyReLU ELU GELU SiLU
        Hardtanh Tanh Sigmoid Softplus Hardswish Softmax LogSoftmax
    """.split()  # noqa: SIM905
}
_NOT_SETTINGS = ("device", "dtype", "args", "kwargs", "min_value", "max_value")  # the last two are obsolete


class Residual(nn.Sequential):
    """Layers whose output is added to their input."""

    def forward(self, input: Tensor) -> Tensor:
        return input + functools.reduce(lambda values, layer: layer(values), self, input)


class BranchSum(nn.Sequential):
    """Branches that all get the input, and whose outputs are added."""

    def forward(self, input: Tensor) -> Tensor:
        outputs: list[Tensor] = [branch(input) for branch in self]
        return functools.reduce(torch.add, outputs)


CONTAINER_KEYS: dict[type[nn.Module], str] = {
    nn.Sequential: "steps",
    Residual: "added",
    BranchSum: "branches",
}


def has_custom_hooks(module: nn.Module) -> bool:
    """Whether it has a patched `forward`, or hooks other than those of pruning and weight norms."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return "forward" in vars(module) or not all(isinstance(hook, REPARAMETRIZATION_HOOKS) for hook in hooks)


def describe_layers(module: nn.Module) -> dict[str, Any] | None:
    """Return the JSON description of `module`, or None unless it is a sequence of standard layers."""
    module_type = parametrize.type_before_parametrizations(module)
    if has_custom_hooks(module):
        return None
    if key := CONTAINER_KEYS.get(module_type):
        # `named_children` would skip a layer that is used twice.
        steps = [[name, layer and describe_layers(layer)] for name, layer in module._modules.items()]
        return {key: steps} if all(layer for _, layer in steps) else None
    if LAYERS.get(module_type.__name__) is not module_type:
        return None
    names = [name for name in inspect.signature(module_type).parameters if name not in _NOT_SETTINGS]
    # Reading a parametrized bias would evaluate it, and its presence is all that is needed.
    settings = {name: parametrize.is_parametrized(module, name) or getattr(module, name) for name in names}
    # bias=True is the default, and an option that older torch versions lack for some layers.
    if settings.pop("bias", True) is None:
        settings["bias"] = False
    settings = serialize_record(settings, {})  # sizes may be NumPy integers
    return {"layer": module_type.__name__, "settings": settings}


def build_layers(description: dict[str, Any]) -> nn.Module:
    for module_type, key in CONTAINER_KEYS.items():
        if key in description:
            return module_type(OrderedDict((name, build_layers(step)) for name, step in description[key]))
    stored = description["settings"].items()
    settings = {name: tuple(value) if isinstance(value, list) else value for name, value in stored}
    layer: nn.Module = LAYERS[description["layer"]](**settings)
    return layer
