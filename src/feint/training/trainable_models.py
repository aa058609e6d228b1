"""The copy of a model that is trained, and its conversion back to the caller's device and dtypes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from feint.data.dataset import Data
from feint.errors import InputError, wrap_input_errors
from feint.execution.backends.cpu.live_conv import WinogradConvolutions
from feint.execution.evaluator import Evaluator, Loss, Surrogate, open_evaluator
from feint.io.checkpoints import State
from feint.io.pixels import CHANNEL_COUNTS
from feint.models.classifier import Classifier, as_classifier
from feint.models.copying import copy_module
from feint.models.preprocessing import Preprocessing

HALF_PRECISION_DTYPES = (torch.float16, torch.bfloat16)


class TrainableModel:
    """An evaluator's model while it is trained. With `freezes_batch_norm`, BatchNorm stays in eval mode."""

    def __init__(self, evaluator: Evaluator, freezes_batch_norm: bool = False) -> None:
        self.evaluator, self.classifier = evaluator, evaluator.classifier
        self.frozen_layers = find_batch_norms(self.classifier) if freezes_batch_norm else []

    def set_train_mode(self) -> None:
        self.classifier.train()
        for layer in self.frozen_layers:
            layer.eval()

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        was_training = self.classifier.training
        self.classifier.eval()
        self.evaluator.refresh_backend()
        yield
        if was_training:
            self.set_train_mode()

    def compute_training_logits(self, images: Tensor) -> Tensor:
        if not images.is_cpu:
            return self.evaluator.compute_training_logits(images)
        with WinogradConvolutions():
            return self.evaluator.compute_training_logits(images)

    def estimate_logits(self, images: Tensor) -> Tensor:
        return self.evaluator.estimate_logits(images)

    def compute_input_gradient(
        self, images: Tensor, loss: Loss, surrogate: Surrogate | None = None
    ) -> tuple[Tensor, Tensor]:
        return self.evaluator.compute_input_gradient(images, loss, surrogate)

    @torch.no_grad()
    def compute_correct_mask(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return which images are classified correctly. NaN logits count as incorrect."""
        compute_logits = self.evaluator.compute_training_logits
        logits = torch.cat(self.evaluator.map_batches(len(images), lambda rows: compute_logits(images[rows])))
        return (logits.argmax(1) == labels) & ~logits.isnan().any(1)


def copy_for_training(model: nn.Module, data: Data) -> Classifier:
    """Return a copy of `model` with trainable parameters, on the device where jobs run."""
    original = as_classifier(model)
    with wrap_input_errors("Cannot copy the model"):
        classifier = copy_module(original).to(original.get_job_device()).eval()
    if not list(classifier.parameters()):
        raise InputError("The model has no weights to train.")
    classifier.zero_grad()
    channels, height, width = data.pixels.shape[1:]
    if classifier.preprocessing is None and channels in CHANNEL_COUNTS:  # so that it takes files of any size
        classifier.preprocessing = Preprocessing((height, width), fit="cover", channels=channels)
    if not any(weight.requires_grad for weight in classifier.parameters()):
        classifier.requires_grad_()  # frozen as a whole for attacks; a partly frozen model stays so
    return classifier


@contextmanager
def open_training_evaluator(
    classifier: Classifier, sample: Tensor, seed: int
) -> Iterator[tuple[Evaluator, dict[str, torch.dtype]]]:
    """Convert `classifier` to float32 and its fastest memory format, and back on exit.

    It yields the evaluator, and the original dtype of each half-precision parameter and buffer.
    """
    # Adam's moments underflow in half precision, and its small updates are rounded away.
    tensors = (*classifier.named_parameters(), *classifier.named_buffers())
    dtypes = {name: tensor.dtype for name, tensor in tensors if tensor.dtype in HALF_PRECISION_DTYPES}
    cast_tensors(classifier, dict.fromkeys(dtypes, torch.float32))
    with ExitStack() as stack:
        try:
            _set_memory_format(classifier, torch.channels_last)
            evaluator = stack.enter_context(open_evaluator(classifier, sample, seed, training=True))
        except InputError:  # as when the model flattens with `.view`
            _set_memory_format(classifier, torch.contiguous_format)
            evaluator = stack.enter_context(open_evaluator(classifier, sample, seed, training=True))
        yield evaluator, dtypes
    _set_memory_format(classifier, torch.contiguous_format)
    cast_tensors(classifier, dtypes)


def cast_tensors(classifier: Classifier, dtypes: dict[str, torch.dtype]) -> None:
    """Cast the named parameters and buffers in place."""
    for name, tensor in (*classifier.named_parameters(), *classifier.named_buffers()):
        if name in dtypes:
            tensor.data = tensor.data.to(dtypes[name])


def copy_weights(model: nn.Module) -> State:
    """Return a copy of the state dict, on the CPU."""
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def load_weights(model: nn.Module, weights: State) -> None:
    """Load `weights` with the model's own version metadata, which modules such as MNASNet require."""
    state = model.state_dict()
    state.update(weights)
    model.load_state_dict(state)


def find_batch_norms(model: nn.Module) -> list[nn.Module]:
    """Return the BatchNorm layers, including scripted ones."""
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
        or "BatchNorm" in getattr(module, "original_name", "")
    ]


def _set_memory_format(classifier: Classifier, memory_format: torch.memory_format) -> None:
    for weight in classifier.parameters():
        if weight.ndim == 4:
            weight.data = torch.empty_like(weight, memory_format=memory_format).copy_(weight.data)
