"""How the tensors that an attack optimizes map to the examples that it returns, and to the model's inputs.

An *image* is a `[C, H, W]` tensor in the search space. An *example* is exactly what the user gets: the same
tensor, or a PIL image at its file's size. An *input* is an example after the model's resize and crop.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image, ImageChops
from torch import Tensor

from feint.data.images import ImageSource, open_8_bit_image
from feint.io.pixels import add_perturbation, convert_to_image, convert_to_tensor, to_float, to_uint8
from feint.models.preprocessing import Preprocessing
from feint.threat_models import ThreatModel
from feint.transforms.differentiable import clamp_pixels, convert_to_grayscale

Examples = Any  # an `[N, C, H, W]` tensor, or a list of PIL images
BatchTransform = Callable[[Tensor], Tensor] | None  # may return several consecutive rows per image


class Parameterization(ABC):
    """A map from the search space to examples and inputs. Its methods take each row's image index.

    Attributes:
        originals: The unperturbed inputs, on the CPU.
        preprocessing: The map from an example to its input.
        masks: Per example, None or a boolean tensor of its shape that is True where it may change.
        is_exact: Whether `render_inputs` gives exactly the inputs of the examples.
    """

    originals: Tensor
    preprocessing: Preprocessing
    masks: Tensor | Sequence[Tensor] | None = None
    is_exact: bool

    def __len__(self) -> int:
        return len(self.originals)

    def get_images(self) -> Tensor:
        """Return all unperturbed images."""
        return to_float(self.originals)

    def get_image_mask(self) -> Tensor | None:
        """Return where the images may change, or None for everywhere."""
        return None

    def compute_norm_ratios(self, threat_model: ThreatModel) -> Tensor:
        """Return, per image, how many times larger a perturbation's norm is in the example."""
        return torch.ones(len(self))

    def render_inputs(self, images: Tensor, indices: Tensor, transform: BatchTransform = None) -> Tensor:
        """Return the inputs, differentiably. `transform` is applied before the model's resize and crop."""
        return transform(images) if transform else images

    def calibrate_rendering(self, images: Tensor, inputs: Tensor, indices: Tensor) -> None:  # noqa: B027
        """Make `render_inputs` exact at `images`, whose examples have the true `inputs`."""

    def release_images(self, indices: Tensor) -> None:  # noqa: B027
        """Free the memory of images whose attack is finished."""

    @abstractmethod
    def build_examples(self, images: Tensor, indices: Tensor) -> Examples:
        """Return the examples that `images` stand for."""

    @abstractmethod
    def compute_inputs(self, examples: Examples) -> Tensor:
        """Return the model's exact float inputs."""

    @abstractmethod
    def compute_distances(self, examples: Examples, indices: Tensor, threat_model: ThreatModel) -> Tensor:
        """Return the norm of each example's difference from its original, on the CPU."""

    @abstractmethod
    def check_pixels(self, examples: Examples, indices: Tensor, quantize: bool) -> Tensor:
        """Return a CPU mask of the examples that are in [0, 1], respect `masks`, and are 8-bit if asked."""


class TensorParameterization(Parameterization):
    """Images at the model's input size, which are their own examples and inputs."""

    is_exact = True
    masks: Tensor | None

    def __init__(self, originals: Tensor, masks: Tensor | None = None) -> None:
        self.originals, self.masks = originals, masks
        self._device_originals: dict[torch.device, Tensor] = {}
        self.preprocessing = Preprocessing(channels=originals.shape[1])

    def get_image_mask(self) -> Tensor | None:
        return self.masks

    def build_examples(self, images: Tensor, indices: Tensor) -> Tensor:
        return images

    def compute_inputs(self, examples: Tensor) -> Tensor:
        return examples

    def compute_distances(self, examples: Tensor, indices: Tensor, threat_model: ThreatModel) -> Tensor:
        return threat_model.compute_norm(examples - self._get_originals(indices, examples.device)).cpu()

    def check_pixels(self, examples: Tensor, indices: Tensor, quantize: bool) -> Tensor:
        is_valid = examples == (to_float(to_uint8(examples)) if quantize else examples.clamp(0, 1))
        if self.masks is not None:
            is_unchanged = examples == self._get_originals(indices, examples.device)
            is_valid = is_valid.where(self.masks[indices.cpu()].to(examples.device), is_unchanged)
        return is_valid.flatten(1).all(1).cpu()

    def _get_originals(self, indices: Tensor, device: torch.device) -> Tensor:
        if device not in self._device_originals:
            self._device_originals[device] = self.originals.to(device)
        return to_float(self._device_originals[device][indices.to(device)])


class FileParameterization(Parameterization):
    """Image files, whose examples keep their own size. A subclass chooses the search space."""

    is_exact = False

    def __init__(
        self,
        originals: Tensor,
        sources: Sequence[ImageSource],
        preprocessing: Preprocessing,
        masks: Sequence[Tensor] | None = None,
    ) -> None:
        self.originals, self.masks = originals, masks
        self.sources, self.preprocessing = sources, preprocessing
        self._decoded: dict[int, Image.Image] = {}

    def get_source_image(self, index: int) -> Image.Image:
        """Return the decoded original, which is cached until `release_images`."""
        if index not in self._decoded:
            self._decoded[index] = open_for_model(self.preprocessing, self.sources[index])
        return self._decoded[index]

    def release_images(self, indices: Tensor) -> None:
        for index in indices.tolist():
            self._decoded.pop(index, None)

    def build_examples(self, images: Tensor, indices: Tensor) -> list[Image.Image]:
        """By default the search space is the model's input, and the perturbation is resampled."""
        deltas = images.cpu() - to_float(self.originals[indices.cpu()])
        return [
            self.preprocessing.apply_perturbation(self.get_source_image(index), delta)
            for index, delta in zip(indices.tolist(), deltas, strict=True)
        ]

    def compute_inputs(self, examples: list[Image.Image]) -> Tensor:
        return torch.stack([self.preprocessing(example) for example in examples]) / 255

    def compute_distances(self, examples: Examples, indices: Tensor, threat_model: ThreatModel) -> Tensor:
        originals = map(self.get_source_image, indices.tolist())
        return torch.tensor(list(map(threat_model.compute_image_distance, examples, originals)))

    def check_pixels(self, examples: list[Image.Image], indices: Tensor, quantize: bool) -> Tensor:
        if self.masks is None:
            return torch.ones(len(examples), dtype=torch.bool)
        is_valid = []
        for example, index in zip(examples, indices.tolist(), strict=True):
            difference = convert_to_tensor(ImageChops.difference(example, self.get_source_image(index)))
            is_valid.append(not (difference.bool() & ~self.masks[index]).any())
        return torch.tensor(is_valid)


class FileLayout(NamedTuple):
    """The sizes of an image file, which are known before it is attacked."""

    shape: tuple[int, int, int]  # of the example
    block_size: int
    is_input: bool  # the file is exactly the model's input, so it can be attacked as a tensor


@dataclass
class _LinearResize:
    """A linear model of the preprocessing: `vertical @ image @ horizontal.T`, plus an offset."""

    image: Tensor  # the original, with one value per block
    vertical: Tensor
    horizontal: Tensor
    border: Tensor  # the fill around an image that does not cover the input
    residual: Tensor  # the error at the latest true input: rounding, clipping and detail within blocks


class BlockParameterization(FileParameterization):
    """Image files with one variable per block of pixels, so that a step costs the same for any file size.

    Images are zero-padded to a common shape. If both orientations occur, portrait images are transposed,
    which keeps the padding small.
    """

    def __init__(
        self,
        originals: Tensor,
        sources: Sequence[ImageSource],
        preprocessing: Preprocessing,
        layouts: Sequence[FileLayout],
        masks: Sequence[Tensor] | None = None,
    ) -> None:
        super().__init__(originals, sources, preprocessing, masks)
        self._block_sizes = [layout.block_size for layout in layouts]
        is_portrait = [layout.shape[1] > layout.shape[2] for layout in layouts]
        self._is_transposed = [value and not all(is_portrait) for value in is_portrait]
        self._resizes: dict[int, _LinearResize] = {}

    def get_images(self) -> Tensor:
        return self._stack_padded([self._get_resize(index).image for index in range(len(self))])

    def get_image_mask(self) -> Tensor | None:
        if self.masks is None:
            return None
        pairs = zip(self.masks, self._block_sizes, strict=True)
        blocks = [F.max_pool2d(mask.float(), size, ceil_mode=True) > 0 for mask, size in pairs]
        return self._stack_padded(blocks)

    def compute_norm_ratios(self, threat_model: ThreatModel) -> Tensor:
        def compute_block_norm(size: int) -> float:
            return threat_model.compute_image_distance(*(Image.new("L", (size, size), v) for v in (255, 0)))

        sizes = self._block_sizes
        ratios = [compute_block_norm(size) / compute_block_norm(1) if size > 1 else 1.0 for size in sizes]
        return torch.tensor(ratios)

    def render_inputs(self, images: Tensor, indices: Tensor, transform: BatchTransform = None) -> Tensor:
        inputs = []
        for image, index in zip(images, indices.tolist(), strict=True):
            resize, batch = self._get_resize(index), self._remove_padding(image, index)[None]
            offset = resize.border if transform else resize.residual
            batch = transform(batch) if transform else batch
            inputs.append(self._apply_resize(resize, batch) + offset.to(image))
        return clamp_pixels(torch.cat(inputs))

    def calibrate_rendering(self, images: Tensor, inputs: Tensor, indices: Tensor) -> None:
        for image, actual, index in zip(images.cpu(), inputs.cpu(), indices.tolist(), strict=True):
            resize = self._get_resize(index)
            resize.residual = actual - self._apply_resize(resize, self._remove_padding(image, index))

    def build_examples(self, images: Tensor, indices: Tensor) -> list[Image.Image]:
        return list(map(self._build_example, images.cpu(), indices.tolist()))

    def _build_example(self, image: Tensor, index: int) -> Image.Image:
        original, block_size = self.get_source_image(index), self._block_sizes[index]
        image = self._remove_padding(image, index)
        if block_size == 1:
            example = convert_to_image(to_uint8(image))
        else:
            size = image.shape[2] * block_size, image.shape[1] * block_size
            example = add_perturbation(original, image - self._get_resize(index).image, size)
        if self.masks is not None:  # a block may be masked in part
            pixels = convert_to_tensor(example).where(self.masks[index], convert_to_tensor(original))
            example = convert_to_image(pixels)
        example.info = dict(original.info)
        return example

    def _get_resize(self, index: int) -> _LinearResize:
        if index not in self._resizes:
            source, block_size = self.get_source_image(index), self._block_sizes[index]
            vertical, horizontal = self.preprocessing.compute_resize_matrices(*source.size[::-1], block_size)
            fill = torch.tensor(self.preprocessing.fill[: self.preprocessing.channels])[:, None, None] / 255
            border = fill * (1 - vertical.sum(1)[:, None] * horizontal.sum(1))
            image = convert_to_tensor(source.reduce(block_size)) / 255
            self._resizes[index] = resize = _LinearResize(image, vertical, horizontal, border, border)
            resize.residual = self.originals[index] / 255 - self._apply_resize(resize, image)
        return self._resizes[index]

    def _apply_resize(self, resize: _LinearResize, images: Tensor) -> Tensor:
        images = convert_to_grayscale(images) if self.preprocessing.channels == 1 else images
        return resize.vertical.to(images) @ (images @ resize.horizontal.to(images).T)

    def _stack_padded(self, images: list[Tensor]) -> Tensor:
        pairs = zip(images, self._is_transposed, strict=True)
        images = [image.mT if is_transposed else image for image, is_transposed in pairs]
        shape = map(max, zip(*(image.shape for image in images), strict=True))
        batch = images[0].new_zeros(len(images), *shape)
        for row, image in zip(batch, images, strict=True):
            row[tuple(map(slice, image.shape))] = image
        return batch

    def _remove_padding(self, image: Tensor, index: int) -> Tensor:
        image = image.mT if self._is_transposed[index] else image
        return image[tuple(map(slice, self._get_resize(index).image.shape))].contiguous()


def compute_block_size(preprocessing: Preprocessing, image: Image.Image) -> int:
    """Return the side of the squares that change together. The model's resize averages finer detail away."""
    height, width = preprocessing.compute_resized_size(image.height, image.width)
    return max(1, math.floor(min(image.height / height, image.width / width) + 0.25))


def compute_layout(preprocessing: Preprocessing, image: Image.Image) -> FileLayout:
    is_input = (
        preprocessing.preserves_size(image.height, image.width)
        and len(image.mode) == preprocessing.channels
        and not image.info.get("icc_profile")
    )
    shape = max(len(image.mode), preprocessing.channels), image.height, image.width
    return FileLayout(shape, compute_block_size(preprocessing, image), is_input)


def reduce_example(preprocessing: Preprocessing, example: Image.Image | Tensor) -> Image.Image:
    """Return `example` as a PIL image with one pixel per block."""
    if isinstance(example, Tensor):
        return convert_to_image(to_uint8(example))
    return example.reduce(compute_block_size(preprocessing, example))


def open_for_model(preprocessing: Preprocessing, source: ImageSource) -> Image.Image:
    """Decode `source`. A grayscale file becomes RGB for an RGB model, so that all channels can change."""
    image = open_8_bit_image(source)
    return image.convert("RGB") if image.mode == "L" and preprocessing.channels == 3 else image
