"""The optimizers of a training run, and the running average of its weights."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from feint.errors import InputError, wrap_input_errors
from feint.io.checkpoints import State
from feint.training.muon import Muon

OptimizerFactory = Callable[[list[nn.Parameter]], Optimizer]

SGD_MOMENTUM = 0.9


@dataclass(frozen=True)
class OptimizerConfig:
    """How the weights are updated.

    Attributes:
        optimizer: "muon", "adam", "sgd", or the caller's factory. "muon" uses Adam for the first and last
            layers, biases and scales.
        weight_decay: For weights with two or more dimensions. It is decoupled, except for "sgd".
        betas: Adam's decay rates.
        weight_average: The time constant of the weights' moving average, as a fraction of the run.
        input_sparsity: Shrinks all but the largest weight of each filter in the first convolution by this
            multiple of its learning rate. A filter with one weight can threshold a pixel, which removes any
            perturbation of a black or white one. Gradient descent alone takes many epochs to find that.
        input_lr_factor: Scales that layer's learning rate, if `input_sparsity` is set.
    """

    optimizer: str | OptimizerFactory = "adam"
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    weight_average: float = 0.0
    input_sparsity: float = 0.0
    input_lr_factor: float = 6.0


class WeightOptimizer:
    """Updates the trainable weights of `model`."""

    def __init__(self, model: nn.Module, config: OptimizerConfig) -> None:
        self.config = config
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._input_layer = _find_input_layer(model) if config.input_sparsity else None
        self.optimizers = self._create_optimizers()
        groups = self._list_groups()
        # Groups keep their learning rates relative to the first.
        self._lr_factors = [float(group["lr"] / groups[0]["lr"]) for group in groups]

    def update_weights(self, loss: Tensor, lr: float) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        loss.backward()
        for group, factor in zip(self._list_groups(), self._lr_factors, strict=True):
            group["lr"] = factor * lr
        for optimizer in self.optimizers:
            with wrap_input_errors(f"{type(optimizer).__name__}.step failed"):
                optimizer.step()
        if self._input_layer is not None:
            weight, limit = self._input_layer.weight.data, self.config.input_sparsity * lr
            limit *= self.config.input_lr_factor
            is_largest = weight.abs() == weight.abs().amax((1, 2, 3), keepdim=True)
            weight -= weight.clamp(-limit, limit).masked_fill_(is_largest, 0)

    def get_state(self) -> Tensor:
        """Return the optimizers' state dicts as bytes, since they may hold values other than tensors."""
        buffer = io.BytesIO()
        torch.save([optimizer.state_dict() for optimizer in self.optimizers], buffer)
        return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)

    def load_state(self, state: Tensor) -> None:
        saved = torch.load(io.BytesIO(state.numpy().tobytes()), map_location="cpu", weights_only=True)
        for optimizer, state_dict in zip(self.optimizers, saved, strict=True):
            optimizer.load_state_dict(state_dict)

    def _list_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _create_optimizers(self) -> list[Optimizer]:
        config = self.config
        if not isinstance(config.optimizer, str):
            return [create_user_optimizer(config.optimizer, self.weights)]
        input_weights = list(self._input_layer.parameters()) if self._input_layer else []
        matrices = [weight for weight in self.weights if weight.ndim > 1]
        hidden = matrices[1:-1] if config.optimizer == "muon" else []
        excluded = set(map(id, hidden + input_weights))
        remaining = [weight for weight in self.weights if id(weight) not in excluded]
        groups: list[dict[str, Any]] = [
            {"params": [w for w in remaining if w.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [w for w in remaining if w.ndim <= 1]},
            {"params": input_weights, "lr": config.input_lr_factor},
        ]
        if config.optimizer == "sgd":
            return [torch.optim.SGD(groups, lr=1, momentum=SGD_MOMENTUM, nesterov=True)]
        adam = torch.optim.AdamW(groups, lr=1, betas=config.betas, weight_decay=0, fused=True)
        return [adam, Muon(hidden, 1, config.weight_decay)] if hidden else [adam]


def create_user_optimizer(factory: OptimizerFactory, weights: list[nn.Parameter]) -> Optimizer:
    advice = "Pass a function of the parameters, such as functools.partial(torch.optim.SGD, lr=0.1)."
    if not callable(factory):
        raise InputError(f"optimizer cannot be a {type(factory).__name__}: harden trains a copy. {advice}")
    with wrap_input_errors("optimizer failed", advice):
        optimizer = factory(list(weights))
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"optimizer returned {type(optimizer).__name__}. {advice}")
    groups = optimizer.param_groups
    if not {id(weight) for group in groups for weight in group["params"]} <= set(map(id, weights)):
        raise InputError(
            f"optimizer must use the parameters that it is given: harden trains a copy. {advice}"
        )
    if not groups[0].get("lr"):
        raise InputError(f"optimizer must have a learning rate above zero. {advice}")
    return optimizer


class WeightAverage:
    """An exponential moving average of the parameters and BatchNorm statistics (Izmailov et al. 2018)."""

    def __init__(self, model: nn.Module, time_constant: float) -> None:
        self.model, self.time_constant = model, time_constant
        self.state: State = {}
        self.reset_average()

    def reset_average(self) -> None:
        """Set the average to the current weights."""
        self.state = {name: tensor.clone() for name, tensor in self._get_tensors().items()}

    def update_average(self, progress_increment: float) -> None:
        if self.state:
            weight = min(1.0, progress_increment / self.time_constant)
            torch._foreach_lerp_(list(self.state.values()), list(self._get_tensors().values()), weight)

    def load_state(self, state: State) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(state[name])

    def apply_average(self) -> None:
        """Overwrite the model's weights with their average."""
        self._copy_to_model(self.state)

    @contextmanager
    def use_average(self) -> Iterator[None]:
        current = {name: tensor.clone() for name, tensor in self._get_tensors().items()}
        self.apply_average()
        yield
        self._copy_to_model(current)

    def _copy_to_model(self, state: State) -> None:
        for name, tensor in self._get_tensors().items():
            tensor.copy_(state[name])

    def _get_tensors(self) -> State:
        if not self.time_constant:
            return {}
        weights = {name: w.detach() for name, w in self.model.named_parameters() if w.requires_grad}
        buffers = self.model.named_buffers()
        return weights | {name: b for name, b in buffers if name.endswith(("running_mean", "running_var"))}


def _find_input_layer(model: nn.Module) -> nn.Conv2d | None:
    """With a stride, filters of one weight would skip most pixels."""
    layer = next(module for module in model.modules() if list(module.parameters(recurse=False)))
    if type(layer) is not nn.Conv2d or not isinstance(layer.weight, nn.Parameter):
        return None
    return layer if layer.stride == (1, 1) and all(w.requires_grad for w in layer.parameters()) else None
