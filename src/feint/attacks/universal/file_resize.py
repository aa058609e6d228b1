"""Carrying a perturbation of the model's input through the resize and crop of an image file."""

import functools
import math
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from feint.attacks.quantization import floor_to_levels
from feint.attacks.verification import is_within_eps
from feint.data.image_files import ImageFiles
from feint.io.pixels import LEVEL, add_perturbation, to_float, to_uint8
from feint.models.preprocessing import Preprocessing
from feint.threat_models import ThreatModel

BLOCKS_PER_INPUT_PIXEL = 3  # per axis, in a large file; coarser blocks lose amplitude where they misalign
REGULARIZATION = 0.1  # relative; it keeps the inverse from amplifying what the resize removes
ITERATION_COUNT, SEARCH_ITERATION_COUNT = 4, 2
SATURATION_GAIN = 2.0
SEARCH_SIZE_COUNT = 4
MAX_SEARCH_RATIO = 2  # of a file to its resized image; larger files behave alike, and cost more
SHRINK_FACTOR = 0.98

Matrices = tuple[Tensor, Tensor]  # vertical and horizontal


@dataclass(frozen=True, eq=False)
class FileResize:
    """The resize and crop of one file size, as a linear map of square blocks of pixels.

    Attributes:
        block_size: The side of a block.
        forward: From the blocks to the model's input.
        inverse: Its regularized pseudoinverse.
    """

    block_size: int
    forward: Matrices
    inverse: Matrices

    def to(self, device: torch.device) -> "FileResize":
        pairs = ((first.to(device), second.to(device)) for first, second in (self.forward, self.inverse))
        return FileResize(self.block_size, *pairs)

    def solve_perturbation(
        self,
        delta: Tensor,
        bound: float,
        support: Tensor | None = None,
        iteration_count: int = ITERATION_COUNT,
    ) -> Tensor:
        """Return blocks within ±`bound`, and zero outside `support`, that the resize maps nearest `delta`.

        A pixel of `delta` at the bound would have gone further, so its target is beyond the bound.
        """
        delta = delta.where(delta.abs() < bound - LEVEL / 2, SATURATION_GAIN * delta)
        unbounded, residual = torch.zeros(()), delta
        for iteration in range(1, iteration_count + 1):
            unbounded = unbounded + _apply_matrices(self.inverse, residual)
            blocks = (unbounded if support is None else unbounded * support).clamp(-bound, bound)
            if iteration < iteration_count:
                residual = delta - _apply_matrices(self.forward, blocks)
        return blocks

    def map_support(self, delta: Tensor) -> Tensor | None:
        """Return a mask of the blocks that mostly feed the pixels which `delta` changes; None for all."""
        if (support := delta.any(-3, keepdim=True)).all():
            return None
        return _apply_matrices((self.forward[0].abs().T, self.forward[1].abs().T), support.float() - 0.5) > 0

    def render_perturbation(self, delta: Tensor, bound: float) -> Tensor:
        """Return approximately what reaches the model once `delta` is put on a file."""
        return _apply_matrices(
            self.forward, self.solve_perturbation(delta, bound, None, SEARCH_ITERATION_COUNT)
        )

    def backpropagate(self, gradient: Tensor) -> Tensor:
        """Map a gradient back through `render_perturbation`, straight through its bound."""
        return _apply_matrices(self._round_trip, gradient)

    @functools.cached_property
    def _round_trip(self) -> Matrices:
        """These are symmetric."""
        return self.forward[0] @ self.inverse[0], self.forward[1] @ self.inverse[1]


@functools.lru_cache(16)
def create_file_resize(preprocessing: Preprocessing, height: int, width: int) -> FileResize:
    resized_height, resized_width = preprocessing.compute_resized_size(height, width)
    block_size = max(1, round(min(height / resized_height, width / resized_width) / BLOCKS_PER_INPUT_PIXEL))
    vertical, horizontal = forward = preprocessing.compute_resize_matrices(height, width, block_size)
    return FileResize(block_size, forward, (_invert_matrix(vertical), _invert_matrix(horizontal)))


def list_search_resizes(files: ImageFiles) -> list[FileResize]:
    """Return the resizes of a few of the files' sizes, the median first."""

    def compute_ratio(height: int, width: int) -> float:
        return height / files.preprocessing.compute_resized_size(height, width)[0]

    def limit_size(height: int, width: int) -> tuple[int, int]:
        factor = min(1, MAX_SEARCH_RATIO / compute_ratio(height, width))
        return round(factor * height), round(factor * width)

    order = files.sizes.prod(1).argsort(stable=True)
    ranks = ((torch.arange(SEARCH_SIZE_COUNT) + 0.5) / SEARCH_SIZE_COUNT * len(order)).long()
    sizes = files.sizes[order[[len(order) // 2, *ranks.tolist()]]].tolist()
    if compute_ratio(*sizes[0]) > 1:  # with one size alone, the search could fit its aliasing
        sizes.append([2 * side for side in sizes[0]])
    unique_sizes = dict.fromkeys(limit_size(*size) for size in sizes)
    return [create_file_resize(files.preprocessing, *size) for size in unique_sizes]


def get_file_bound(threat_model: ThreatModel, eps: float) -> float:
    """Only an L∞ budget holds for a file's own pixels."""
    return float(floor_to_levels(torch.tensor(eps))) if threat_model.is_elementwise else math.inf


def perturb_file(
    image: Image.Image,
    original: Tensor,
    delta: Tensor,
    preprocessing: Preprocessing,
    threat_model: ThreatModel,
    eps: float,
) -> Image.Image:
    """Return `image` with the 8-bit perturbation that best reproduces `delta` on its input, `original`."""
    original = to_float(to_uint8(original[None]))
    resize = create_file_resize(preprocessing, image.height, image.width)
    quantized = (threat_model.quantize_images(original, delta[None], torch.tensor([eps])) - original)[0]
    blocks = resize.solve_perturbation(
        quantized, get_file_bound(threat_model, eps), resize.map_support(delta)
    )
    size = blocks.shape[2] * resize.block_size, blocks.shape[1] * resize.block_size
    while True:
        example = add_perturbation(image, blocks, size)
        if threat_model.is_elementwise:
            return example
        # Rounding can take the model's input beyond eps.
        norm = threat_model.compute_norm(to_float(preprocessing(example)[None]) - original)
        if is_within_eps(norm, eps) or not to_uint8(blocks.abs().clamp_max(1)).any():
            return example
        blocks = blocks * (SHRINK_FACTOR * eps / norm)


def _apply_matrices(matrices: Matrices, values: Tensor) -> Tensor:
    return matrices[0] @ (values @ matrices[1].T)


def _invert_matrix(matrix: Tensor) -> Tensor:
    gram = matrix @ matrix.T
    ridge = REGULARIZATION * gram.diagonal().max() * torch.eye(len(gram))
    inverse: Tensor = torch.linalg.solve(gram + ridge, matrix).T
    return inverse
