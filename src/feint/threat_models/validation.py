"""The check of a user's `ThreatModel` against its contract."""

from typing import Any

import torch
from torch import Tensor

from feint.errors import InputError, wrap_input_errors
from feint.threat_models.base import ThreatModel, broadcast_rows

_PROBE_SCALES = (1.0, 0.3, 0.03, 0.003, 0.1)  # one row each; a row count unlike any channel count
_TOLERANCE = 1e-3  # relative; float32 sums over a large image are inexact


@torch.no_grad()
def check_threat_model(threat_model: ThreatModel, sample: Tensor) -> None:
    """Test a user's four abstract methods on seeded probes with the shape and device of the images `sample`.

    A violation raises an `InputError` that names the class and the method.
    """
    if threat_model.is_built_in:
        return
    shape, generator = (len(_PROBE_SCALES), *sample.shape[1:]), torch.Generator().manual_seed(0)

    def require(condition: Tensor | bool, member: str, requirement: str) -> None:
        if not torch.as_tensor(condition).all():
            raise InputError(f"{type(threat_model).__name__}.{member} must {requirement}.")

    def call(method: str, *arguments: Any) -> Tensor:
        copies = [value.clone() if isinstance(value, Tensor) else value for value in arguments]
        with wrap_input_errors(f"{type(threat_model).__name__}.{method} failed for shape {list(shape)}"):
            output: Tensor = getattr(threat_model, method)(*copies)
        expected = f"float32 {list(shape[:1] if method == 'compute_norm' else shape)}"
        actual = type(output).__name__
        if isinstance(output, Tensor):
            actual = f"{str(output.dtype).removeprefix('torch.')} {list(output.shape)}"
        require(actual == expected, method, f"return a tensor of {expected}; got {actual}")
        require(output.isfinite(), method, "return finite values, also for an all-zero input")
        for index, (value, copy) in enumerate(zip(arguments, copies, strict=True)):
            if isinstance(value, Tensor) and (method, index) != ("project_perturbation", 0):
                require(value == copy, method, "not modify its arguments")
        return output.to(sample.device)

    def is_close(actual: Tensor, expected: Tensor | float) -> Tensor:
        return (actual - expected).abs() <= _TOLERANCE * expected

    require(isinstance(threat_model.name, str), "name", "be a string")
    uniform, gradient = torch.rand(shape, generator=generator), torch.randn(shape, generator=generator)
    images, gradient = (1.2 * uniform - 0.1).clamp(0, 1).to(sample.device), gradient.to(sample.device)
    delta = (gradient.flip(0) / 3).clamp(-1, 1) * broadcast_rows(images.new_tensor(_PROBE_SCALES), images)
    zeros = torch.zeros_like(delta)

    norm = call("compute_norm", delta)
    require((norm > 0) & (call("compute_norm", zeros) == 0), "compute_norm", "be positive, and 0 for zeros")
    require(is_close(call("compute_norm", delta / 2), norm / 2), "compute_norm", "halve when delta is halved")
    if threat_model.is_elementwise:
        requirement = "be False unless compute_norm is the largest absolute value"
        require(is_close(norm, delta.flatten(1).abs().amax(1)), "is_elementwise", requirement)

    method = "project_perturbation"
    projected = call(method, delta, norm / 2, images)
    ratio = call("compute_norm", projected) / (norm / 2)
    require(ratio <= 1 + _TOLERANCE, method, "stay within each row's eps")
    require((images + projected - 0.5).abs() <= 0.5 + 1e-6, method, "keep images + delta in [0, 1]")
    # A projection onto less than the ball would overstate the robustness.
    feasible = (images + delta).clamp(0, 1) - images
    eps = call("compute_norm", feasible)
    error = call("compute_norm", call(method, feasible, 1.01 * eps, images) - feasible)
    require(error <= 0.02 * eps, method, "leave a delta that is within eps and [0, 1] unchanged")
    call(method, zeros, norm, images)

    method = "sample_perturbation"
    first, second = (call(method, shape, torch.Generator().manual_seed(0)) for _ in range(2))
    require(call("compute_norm", first) <= 1 + _TOLERANCE, method, "return norms of at most 1")
    require(first == second, method, "draw its random numbers from generator")

    method = "compute_steepest_direction"
    direction = call(method, gradient)
    inner_product = (direction * gradient).flatten(1).sum(1)
    require(inner_product > 0, method, "have a positive inner product with gradient")
    require(is_close(call("compute_norm", direction), 1.0), method, "return a norm of 1")
    call(method, zeros)
