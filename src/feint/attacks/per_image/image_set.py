"""The images of a per-image job, which are tensors or files, and the arguments that refer to them."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feint.attacks.parameterization import (
    BlockParameterization,
    FileLayout,
    FileParameterization,
    Parameterization,
    TensorParameterization,
    compute_layout,
)
from feint.data.dataset import as_data, build_data
from feint.data.images import (
    ImageSource,
    get_preprocessing,
    list_image_sources,
    load_inputs,
    require_8_bit_image,
)
from feint.errors import InputError, wrap_input_errors
from feint.io.pixels import as_mask, as_tensor, to_float, to_uint8
from feint.models.classifier import Classifier
from feint.threat_models import ThreatModel


class ImageSet:
    """Reads and validates `images` and `mask` for `model`.

    Attributes:
        sources: The files and PIL images; empty for tensors.
        preprocessing: The model's resize and crop.
        data: The model's inputs, and the labels.
        layouts: The sizes of each source.
        mask: None, or a boolean `[1 or N, ...]` tensor whose rows broadcast to the examples.
    """

    def __init__(self, images: Any, labels: Any, model: Classifier, mask: Any = None) -> None:
        self.sources, self.preprocessing = list_image_sources(images) or [], get_preprocessing(model)
        self.layouts: dict[int, FileLayout] = {}

        def record_layout(index: int, image: Any) -> None:
            self.layouts[index] = compute_layout(
                self.preprocessing, require_8_bit_image(image, self.sources[index])
            )

        if self.sources:
            inputs = load_inputs(self.sources, self.preprocessing, record_layout)
            self.data = build_data(inputs, labels, model)
        else:
            self.data = as_data(images, model)
            if labels is not None:
                self.data = build_data(self.data.pixels, labels, model)
        self.mask = None if mask is None else self._parse_mask(mask)

    def iterate_contents(self) -> Iterator[Tensor | bytes]:
        """Yield what the run hash needs beyond `data`: an example includes the pixels outside the crop."""
        yield from map(read_source_bytes, self.sources)
        if self.mask is not None:
            yield from (torch.tensor(self.mask.shape), self.mask)

    def are_inputs(self, indices: Iterable[int]) -> bool:
        """Whether the model takes these images as they are, so that they can be attacked as tensors."""
        return not self.sources or all(self.layouts[index].is_input for index in indices)

    def are_masked_pixels_quantized(self) -> bool:
        """Whether 8-bit examples can hold the masked pixels exactly."""
        pixels = self.data.pixels
        if self.mask is None or pixels.dtype == torch.uint8:
            return True
        pairs = ((pixels[index], self._get_mask(index)) for index in range(len(pixels)))
        return all(((to_float(to_uint8(image)) == image) | mask).all() for image, mask in pairs)

    def check_pixel_budget(self, pixel_counts: Tensor | float) -> None:
        """Refuse an L0 budget below one block of a file, where a failure says nothing about the model."""
        for index, layout in self.layouts.items():
            count = float(pixel_counts[index] if isinstance(pixel_counts, Tensor) else pixel_counts)
            if count < layout.block_size**2:
                raise InputError(
                    f"eps={count:g} is below the {layout.block_size**2} pixels of image {index} that the "
                    "model's resize averages into one. Pass a larger eps, or load_images(files, model)."
                )

    def create_parameterization(self, indices: Tensor, originals: Tensor, optimize: bool) -> Parameterization:
        """Return the parameterization of a shard. Without `optimize`, its examples are given."""
        index_list = indices.tolist()
        masks = [self._get_mask(index) for index in index_list] if self.mask is not None else []
        if not self.sources or (optimize and self.are_inputs(index_list)):
            return TensorParameterization(originals, torch.stack(masks) if masks else None)
        arguments = originals, [self.sources[index] for index in index_list], self.preprocessing
        if optimize:
            layouts = [self.layouts[index] for index in index_list]
            return BlockParameterization(*arguments, layouts, masks or None)
        return FileParameterization(*arguments, masks or None)

    def _get_mask(self, index: int) -> Tensor:
        assert self.mask is not None
        shape = self.layouts[index].shape if self.sources else self.data.pixels.shape[1:]
        return self.mask[index % len(self.mask)].expand(shape)

    def _parse_mask(self, mask: Any) -> Tensor:
        advice = "For files, it has their own size." if self.sources else "Pass [N, H, W] as mask[:, None]."
        for shape in {layout.shape for layout in self.layouts.values()} or [self.data.pixels.shape[1:]]:
            values = as_mask(mask, [len(self.data), *shape], advice)
        return values[(None,) * (4 - values.ndim)]


def read_source_bytes(source: ImageSource) -> bytes:
    return source.read_bytes() if isinstance(source, Path) else source.tobytes()


def parse_eps(eps: Any, image_count: int, threat_model: ThreatModel) -> Tensor | float | None:
    """Validate `eps`: None, a number, or one number per image."""
    if eps is None:
        return None
    if isinstance(eps, list | tuple) or getattr(eps, "shape", None):
        with wrap_input_errors(f"eps must be a number, or one number for each of the {image_count} images"):
            values = as_tensor(eps).float().cpu().reshape(image_count).clone()
            bounds = torch.aminmax(values)
        for bound in bounds:
            threat_model.check_eps(float(bound))
        return values
    eps = eps.item() if hasattr(eps, "item") else eps
    threat_model.check_eps(eps)
    return float(eps)
