"""An ensemble of surrogate models, whose averaged gradient gives perturbations that transfer."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.quantization import is_8_bit
from feint.class_names import check_same_classes
from feint.criteria import Misclassification
from feint.data.images import ImageSource, get_preprocessing, read_inputs
from feint.errors import InputError, check_choice
from feint.execution.backends.precision import Precision
from feint.execution.evaluator import Evaluator, Loss, open_evaluator
from feint.execution.smooth_relu import create_smooth_relu_mode
from feint.io.pixels import convert_to_image, resize_images, to_float, to_uint8
from feint.models.classifier import Classifier
from feint.rng import create_generator
from feint.threat_models import TINY, compute_l2_norm
from feint.transforms.augmentation import InputDiversity

TARGETED_TEMPERATURE = 4.0  # at which the log-odds approach the logit loss (Zhao et al. 2021)


def resolve_method(models: list[Classifier], method: str, choices: Sequence[str]) -> str:
    """Check `method`, and return it, or "transfer" for several models."""
    check_choice("method", method, choices)
    if len(models) > 1 and method not in ("auto", "transfer"):
        raise InputError(f"method={method!r} takes one model; got {len(models)}. Omit it for an ensemble.")
    return "transfer" if len(models) > 1 else method


def prepare_model_inputs(model: Classifier, images: Sequence[ImageSource] | Tensor) -> Tensor:
    """Apply the model's resize and crop to image files, and to tensors of another size."""
    preprocessing = get_preprocessing(model)
    if isinstance(images, Tensor):
        if preprocessing.size in (None, images.shape[2:]):
            return to_float(images)
        if not is_8_bit(images):  # Pillow would round to 8 bits
            return torch.stack([preprocessing(image) for image in images.float()])
        images = [convert_to_image(image) for image in to_uint8(images)]
    return to_float(read_inputs(list(images), preprocessing))


@dataclass(eq=False)
class EnsembleMember:
    """One model. Its logits are divided by `evaluator.logit_scale`, so that members are comparable.

    Attributes:
        evaluator: Runs the model.
        size: The height and width that images are resized to, if any.
        sample: Images on which the strength of input diversity is calibrated.
        calibration_count: The number of transformed images in the calibration.
        min_agreement: The fraction of predictions, above chance, that full strength must preserve.
        reduced_strength: The strength otherwise, as for digit classifiers.
    """

    evaluator: Evaluator
    size: tuple[int, int] | None
    sample: Tensor
    calibration_count: int = 12
    min_agreement: float = 0.4
    reduced_strength: float = 0.1

    @functools.cached_property
    def input_diversity(self) -> InputDiversity:
        images = resize_images(self.sample, self.size).to(self.evaluator.device)
        indices = torch.arange(self.calibration_count) % len(images)
        transform = InputDiversity(images.shape[1])
        predictions = self.evaluator.estimate_logits(images).argmax(1)[indices]
        params = transform.sample_params(len(indices), create_generator(0))
        logits = self.evaluator.estimate_logits(transform.transform_batch(images[indices], params))
        if (logits.argmax(1) == predictions).float().mean() >= self.min_agreement + 1 / logits.shape[1]:
            return transform
        return InputDiversity(images.shape[1], self.reduced_strength)

    def prepare_inputs(self, examples: Sequence[ImageSource] | Tensor, primary_inputs: Tensor) -> Tensor:
        """Return this model's exact inputs."""
        if not self.size:
            return primary_inputs
        examples = examples.cpu() if isinstance(examples, Tensor) else examples
        return prepare_model_inputs(self.evaluator.classifier, examples)

    def estimate_logits(self, images: Tensor) -> Tensor:
        logits = self.evaluator.estimate_logits(resize_images(images, self.size).to(self.evaluator.device))
        return (logits / self.evaluator.logit_scale).to(images)

    def compute_input_gradient(
        self, images: Tensor, loss: Loss, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """Return logits and the gradient; with a `generator`, under input diversity and smoothed ReLUs."""
        logit_scale = self.evaluator.logit_scale
        leaf = images.detach().to(self.evaluator.device).requires_grad_()
        inputs = resize_images(leaf, self.size)
        if generator:
            params = self.input_diversity.sample_params(len(inputs), generator)
            inputs = self.input_diversity.transform_batch(inputs, params)
        logits, gradient = self.evaluator.compute_input_gradient(
            inputs.detach(),
            lambda outputs, rows: loss(outputs.to(images) / logit_scale, rows),
            create_smooth_relu_mode if generator else None,
        )
        return (logits / logit_scale).to(images), torch.autograd.grad(inputs, leaf, gradient)[0].to(images)


class Ensemble:
    """Models with the same classes. Logits are averaged in the scale of the first, `primary`."""

    def __init__(self, members: list[EnsembleMember]) -> None:
        self.members, self.primary = members, members[0].evaluator
        self.evaluators = [member.evaluator for member in members]
        self.name = " + ".join(evaluator.classifier.name for evaluator in self.evaluators)
        for evaluator in self.evaluators[1:]:
            check_same_classes(self.primary.classes, evaluator.classes, evaluator.classifier.name)

    def prepare_gradients(self, precision: Precision, smoothing: float = 0.0) -> None:
        """Select the backends now, so that a process without work has the same notes as the others."""
        for evaluator in self.evaluators:
            evaluator.require_gradients()
            evaluator.prepare_gradients(precision, smoothing)

    def estimate_logits(self, images: Tensor) -> Tensor:
        logits = [member.estimate_logits(images) for member in self.members]
        return torch.stack(logits).mean(0) * self.primary.logit_scale

    def compute_transfer_gradient(
        self, images: Tensor, criterion: Misclassification, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return the mean logits and the gradient of the negative log-odds, as in a transfer attack."""
        criterion = criterion.to(images.device)
        temperature = torch.where(criterion.targeted, TARGETED_TEMPERATURE, 1.0)[:, None]

        def compute_loss(outputs: Tensor, rows: slice) -> Tensor:
            return -criterion[rows].compute_log_odds(outputs / temperature[rows])

        return self.compute_normalized_gradient(images, compute_loss, generator)

    def compute_normalized_gradient(
        self, images: Tensor, loss: Loss, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """Return the mean logits and the mean of the unit gradients, in which no member dominates."""
        logits, gradients = self.compute_member_gradients(images, loss, generator)
        norms = compute_l2_norm(gradients.flatten(0, 1)).clamp_min(TINY)
        return logits, (gradients / norms.view(*gradients.shape[:2], 1, 1, 1)).mean(0)

    def compute_member_gradients(
        self, images: Tensor, loss: Loss, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """Return the mean logits and `[members, N, C, H, W]` gradients. `loss` gets logits of scale 1."""
        outputs = [member.compute_input_gradient(images, loss, generator) for member in self.members]
        logits, gradients = zip(*outputs, strict=True)
        return torch.stack(logits).mean(0) * self.primary.logit_scale, torch.stack(gradients)


def create_ensemble(evaluators: Sequence[Evaluator], sample: Tensor) -> Ensemble:
    """Combine open evaluators. Images are the first model's inputs, and are resized for the others."""
    sizes = [None, *(get_preprocessing(evaluator.classifier).size for evaluator in evaluators[1:])]
    return Ensemble([EnsembleMember(*pair, sample) for pair in zip(evaluators, sizes, strict=True)])


@contextmanager
def open_ensemble(models: list[Classifier], sample: Tensor, seed: int) -> Iterator[Ensemble]:
    """Open an evaluator for each model. Images are resized to the input size of each."""
    with ExitStack() as stack:
        members = []
        for model in models:
            size = get_preprocessing(model).size
            evaluator = stack.enter_context(open_evaluator(model, resize_images(sample, size), seed))
            members.append(EnsembleMember(evaluator, size, sample))
        yield Ensemble(members)
