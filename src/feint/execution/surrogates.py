"""Surrogate gradients, which serve an attack better than the true ones. The forward pass is unchanged."""

from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

SATURATING_OPERATIONS = {
    "relu",
    "relu6",
    "hardtanh",
    "clamp",
    "clip",
    "sigmoid",
    "tanh",
    "hardsigmoid",
    "sign",
}


class LeakyFirstActivation(TorchFunctionMode):
    """Makes the first activation leaky. With `skips_preprocessing`, treats that as the identity (BPDA).

    That is where models put thresholds, by design or by training. A pixel on the flat side of one has no
    gradient, though the attacker could move it across.
    """

    def __init__(self, images: Tensor, leak: float, skips_preprocessing: bool = True) -> None:
        super().__init__()
        self.images = images.clone() if skips_preprocessing else None
        self.leak, self.next_stage = leak, "layer"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        has_parameter = len(args) > 1 and isinstance(args[1], nn.Parameter)
        if self.next_stage == "layer" and name in ("conv2d", "linear") and has_parameter:
            self.next_stage = "activation"
            if self.images is not None and args[0].numel() == self.images.numel():
                args = args[0].detach() + _get_gradient_carrier(self.images).reshape(args[0].shape), *args[1:]
        elif self.next_stage == "activation" and name in SATURATING_OPERATIONS and args:
            self.next_stage = ""
            leak = self.leak * _get_gradient_carrier(args[0])
            return func(*args, **kwargs) + leak
        return func(*args, **kwargs)


def _get_gradient_carrier(values: Tensor) -> Tensor:
    """Return zeros that have the gradient of `values`."""
    return values - values.detach()
