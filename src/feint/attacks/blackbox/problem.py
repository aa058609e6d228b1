"""`QueryProblem`: the images and constraints of a black-box attack, whose model has no `Evaluator`."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from PIL import Image
from torch import Tensor

from feint.attacks.parameterization import FileParameterization, Parameterization
from feint.attacks.quantization import floor_to_levels
from feint.criteria import Misclassification
from feint.io.pixels import to_float, to_uint8
from feint.threat_models import ThreatModel

# One input pixel covers several of a file's pixels, and not all cover equally many.
_FILE_RADIUS_FACTOR = 0.98


@dataclass(frozen=True)
class QueryProblem:
    """The searches work at the model's input size. `budget` is the maximum number of queries per image."""

    parameterization: Parameterization
    criterion: Misclassification
    threat_model: ThreatModel
    eps: float | None
    budget: int
    quantize: bool
    _radii: dict[int, float] = field(default_factory=dict)

    @cached_property
    def box_weights(self) -> Tensor | None:
        """For a weighted L∞ norm, each pixel's bound over the largest one; otherwise None."""
        ones = torch.ones(1, *self.parameterization.originals.shape[1:])
        if self.threat_model.is_built_in or not self.threat_model.is_box_shaped(ones):
            return None
        corner = self.threat_model.compute_steepest_direction(ones)
        return corner / corner.max()

    @property
    def is_box(self) -> bool:
        """Whether the optimum is a corner of the ball, so that a search over signs finds it."""
        return self.threat_model.is_elementwise or self.box_weights is not None

    def get_images(self, indices: Tensor) -> Tensor:
        """Return the original images, rounded to 8 bits if the queries are."""
        originals = self.parameterization.originals[indices]
        return to_float(to_uint8(originals) if self.quantize else originals)

    def compute_distances(self, images: Tensor, indices: Tensor) -> Tensor:
        examples = self.parameterization.build_examples(images, indices)
        return self.parameterization.compute_distances(examples, indices, self.threat_model)

    def compute_radii(self, indices: Tensor) -> Tensor:
        """Return the largest norms around `get_images` whose examples are within `eps` of the originals."""
        for index in set(indices.tolist()) - self._radii.keys():
            self._radii[index] = self._compute_radius(index)
        radii = torch.tensor([self._radii[index] for index in indices.tolist()])
        if not self.quantize:
            return radii * (1 - 1e-5)  # so that float32 rounding stays within eps
        return floor_to_levels(radii) if self.threat_model.is_elementwise else radii

    def scale_to_eps(self, originals: Tensor, delta: Tensor, indices: Tensor) -> Tensor:
        """Return the images in the directions `delta` that are as far from `originals` as `eps` allows."""
        radii = self.compute_radii(indices)
        delta = delta if self.box_weights is None else delta.sign() * self.box_weights
        delta = self.threat_model.rescale_perturbation(delta, radii)
        if self.quantize and not self.threat_model.is_elementwise:
            return self.threat_model.quantize_images(originals, delta, radii)
        return self.threat_model.round_into_ball(delta.add_(originals), originals, radii)

    def _compute_radius(self, index: int) -> float:
        assert self.eps
        parameterization, indices = self.parameterization, torch.tensor([index])
        if not isinstance(parameterization, FileParameterization):
            return self.eps - float(self.compute_distances(self.get_images(indices), indices))
        if self.threat_model.is_elementwise:
            return self.eps
        source, preprocessing = parameterization.get_source_image(index), parameterization.preprocessing
        height, width = preprocessing.compute_resized_size(source.height, source.width)

        def compute_full_norm(mode: str, size: tuple[int, int]) -> float:
            white, black = Image.new(mode, size, "white"), Image.new(mode, size, "black")
            return self.threat_model.compute_image_distance(white, black)

        resized_norm = compute_full_norm("L" if preprocessing.channels == 1 else "RGB", (width, height))
        return _FILE_RADIUS_FACTOR * self.eps * resized_norm / compute_full_norm(source.mode, source.size)
