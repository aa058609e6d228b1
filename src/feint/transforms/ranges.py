"""The built-in transformations: their names, parameter ranges and geometry."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from feint.devices import get_constant
from feint.errors import InputError

Range = tuple[float, float]
ParamValues = dict[str, Tensor]  # transformation name -> [samples, dimensions]


class ParamSpec(NamedTuple):
    """The parameter of one built-in transformation."""

    default: Range
    identity: float  # the value that leaves an image unchanged
    allowed: Range
    dimension_count: int = 1


PARAM_SPECS = {
    "gamut": ParamSpec((0.6, 0.95), 1, (0, 2)),  # saturation factor
    "tone": ParamSpec((0.8, 1.4), 1, (0.2, 5)),  # gamma
    "ink": ParamSpec((0.02, 0.14), 0, (0, 0.5)),  # black level
    "paper": ParamSpec((0.85, 1), 1, (0.5, 1), 3),  # white level per channel
    "scale": ParamSpec((200 / 224, 223 / 224), 1, (0.1, 10)),  # factor
    "rotate": ParamSpec((-45, 45), 0, (-180, 180)),  # degrees, counterclockwise
    "perspective": ParamSpec((-0.1, 0.1), 0, (-0.4, 0.4), 2),  # depth of an edge relative to the center
    "translate": ParamSpec((-0.05, 0.05), 0, (-0.5, 0.5), 2),  # fraction of the width and the height
    "blur": ParamSpec((0, 1), 0, (0, 10)),  # σ in pixels
    "brightness": ParamSpec((0.8, 1.2), 1, (0, 4)),  # factor
    "contrast": ParamSpec((0.8, 1.2), 1, (0, 4)),  # factor
    "colour": ParamSpec((0.9, 1.1), 1, (0, 4), 3),  # gain per channel
    "noise": ParamSpec((0, 0.03), 0, (0, 1)),  # σ in pixel units
    "jpeg": ParamSpec((60, 95), 100, (1, 100)),  # quality
}
GEOMETRIC_NAMES = ("scale", "rotate", "perspective", "translate")
PRINTER_NAMES = ("gamut", "tone", "ink", "paper")


def parse_range(name: str, bounds: Any) -> Range:
    """Parse None (the default range), a pair, or one number, which is mirrored around the identity value."""
    spec = PARAM_SPECS[name]
    minimum, maximum = spec.allowed
    bounds = spec.default if bounds is None else bounds
    try:
        values = [float(value) for value in (bounds if isinstance(bounds, list | tuple) else [bounds])]
        if len(values) == 1:
            values = sorted([values[0], min(max(2 * spec.identity - values[0], minimum), maximum)])
        low, high = values
    except (TypeError, ValueError):
        low = high = math.nan
    if not minimum <= low <= high <= maximum:
        raise InputError(
            f"{name} takes a range from {minimum:g} to {maximum:g}, lower bound first, "
            f"as in {name}={spec.default[0]:.3g}:{spec.default[1]:.3g}; got {bounds!r}."
        )
    return low, high


def compute_inverse_homography(
    values: ParamValues, sample_count: int, height: int, width: int, device: torch.device | None = None
) -> Tensor:
    """Return `[samples, 3, 3]` maps from output to input pixels, both as (x, y, 1) from the center."""
    identity = torch.eye(3, device=device).repeat(sample_count, 1, 1)
    inverse = identity.clone()
    for name in filter(values.__contains__, GEOMETRIC_NAMES):  # each is inverted by hand: `inv` synchronizes
        value, matrix = values[name], identity.clone()
        if name == "scale":
            matrix[:, :2] /= value[:, :, None]
        elif name == "rotate":
            cos, sin = value.deg2rad().cos(), value.deg2rad().sin()
            matrix[:, :2, :2] = torch.cat([cos, -sin, sin, cos], 1).view(-1, 2, 2)
        elif name == "perspective":
            matrix[:, 2, :2] = -2 * value / max(height, width)
        else:
            matrix[:, :2, 2] = -value * get_constant((width, height), value.device)
        inverse = inverse @ matrix
    return inverse
