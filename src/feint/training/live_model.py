"""A model in the caller's own training loop. Nothing here probes it or synchronizes with its device."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from feint.errors import InputError
from feint.execution.backends.cpu.live_conv import WinogradConvolutions
from feint.execution.evaluator import CLAMP_EPSILON, Loss, Surrogate
from feint.models.classifier import as_classifier
from feint.models.outputs import OutputKind, convert_scores, select_scores

# Autograd nodes, without their "Backward0" suffix.
ACTIVATION_NODES = {"Softmax", "Sigmoid"}
RESHAPING_NODES = {"Clone", "ReshapeAlias", "Squeeze", "ToCopy", "Unsqueeze", "View"}

_contiguous_networks = weakref.WeakSet[nn.Module]()  # those that failed on channels-last inputs


class LiveModel:
    """Implements `AttackedModel` for one call of `perturb_batch` or `AdversarialLoss`."""

    def __init__(self, model: nn.Module | Callable[[Tensor], Any]) -> None:
        self.classifier = as_classifier(model)
        if all(values is None or values.is_cpu for values in (self.classifier.mean, self.classifier.std)):
            self.classifier.check_normalization()  # it reads them
        is_declared = self.classifier.output == "probabilities"
        self.output_kind = OutputKind.PROBABILITIES if is_declared else OutputKind.LOGITS

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.classifier.list_modules():
                # Not `eval()`, whose overrides can have side effects such as merging LoRA weights.
                stack.callback(setattr, module, "training", module.training)
                module.training = False
                if isinstance(module, DistributedDataParallel):
                    stack.enter_context(_bypass_collectives(module))
            yield

    def compute_training_logits(self, images: Tensor) -> Tensor:
        inputs = self.classifier.normalize(images).clone()  # a model may modify its input in place
        scores = select_scores(self.classifier.build_scoring_network()(inputs))
        if self.classifier.output != "logits" and _ends_in_activation(scores):
            self.output_kind = OutputKind.PROBABILITIES
        return convert_scores(scores, len(images), self.output_kind).to(images.device)

    def estimate_logits(self, images: Tensor) -> Tensor:
        # With a graph: it shows the output kind, and autocast would cache weights that have none.
        return self.compute_training_logits(images.detach().requires_grad_()).detach()

    def compute_input_gradient(
        self, images: Tensor, loss: Loss, surrogate: Surrogate | None = None
    ) -> tuple[Tensor, Tensor]:
        network = self.classifier.net
        if images.is_cpu and network not in _contiguous_networks:
            with suppress(RuntimeError):  # as when the model flattens with `.view`
                channels_last = images.clone(memory_format=torch.channels_last)
                return self._differentiate(channels_last, loss, surrogate or _use_winograd)
            _contiguous_networks.add(network)
        return self._differentiate(images.contiguous(), loss, surrogate)

    def _differentiate(
        self, images: Tensor, loss: Loss, surrogate: Surrogate | None
    ) -> tuple[Tensor, Tensor]:
        # A model that clamps its input can return a zero gradient at exactly 0 and 1.
        leaf = images.clamp(CLAMP_EPSILON, 1 - CLAMP_EPSILON).requires_grad_()
        with surrogate(leaf) if surrogate else nullcontext():
            logits, gradient = self.compute_training_logits(leaf), None
        with nullcontext() if images.is_meta else torch.autocast(images.device.type, enabled=False):
            losses = loss(logits, slice(None))
            if losses is not None and losses.requires_grad:
                (gradient,) = torch.autograd.grad(losses.sum(), leaf, allow_unused=True)
        if gradient is None:
            raise InputError(
                "The model's outputs have no gradient with respect to its input, so the attack would add "
                "only noise. Remove no_grad, detach or integer casts from its forward method."
            )
        return logits.detach(), gradient.nan_to_num(0, 0, 0)


def _use_winograd(images: Tensor) -> WinogradConvolutions:
    return WinogradConvolutions(frozen_weights=True)


@contextmanager
def _bypass_collectives(wrapper: DistributedDataParallel) -> Iterator[None]:
    """Its `forward` broadcasts buffers, and expects a backward pass to the weights."""
    with ExitStack() as stack:
        if patched := vars(wrapper).get("forward"):  # Accelerate patches it for autocast
            stack.callback(setattr, wrapper, "forward", patched)
        vars(wrapper)["forward"] = wrapper.module.__call__
        stack.callback(vars(wrapper).pop, "forward")
        yield


def _ends_in_activation(scores: Tensor) -> bool:
    node = scores.grad_fn
    while node is not None:
        name = node.name().partition("Backward")[0]
        if name not in RESHAPING_NODES:
            return name in ACTIVATION_NODES
        node = node.next_functions[0][0]
    return False
