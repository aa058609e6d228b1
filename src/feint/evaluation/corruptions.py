"""Accuracy under common corruptions (Hendrycks and Dietterich 2019), and the worst rotation and shift."""

import importlib.util
import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feint.errors import InputError
from feint.execution.evaluator import Evaluator
from feint.io.pixels import CHANNEL_COUNTS, to_float, to_uint8
from feint.metrics import Rate
from feint.models.preprocessing import is_photo_sized
from feint.rng import seed_generators
from feint.transforms.differentiable import warp_images
from feint.transforms.ranges import compute_inverse_homography

PACKAGE = "imagecorruptions-imaug"
CORRUPTION_NAMES = (
    *(
        "gaussian_noise",
        "shot_noise",
        "impulse_noise",
        "defocus_blur",
        "glass_blur",
        "motion_blur",
        "zoom_blur",
    ),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
SEVERITY_COUNT = 5
MIN_SIDE = 32  # of the library's input
_TAKE_A_SEED = ("impulse_noise", "glass_blur")  # the others draw from NumPy's global generator
# The grid of Engstrom et al. 2019, whose shift is 3 pixels of about 30. It is coarser for photos.
MAX_ANGLE, MAX_SHIFT_FRACTION = 30, 0.1
GRID_SIZES, PHOTO_GRID_SIZES = (31, 5), (11, 3)  # angles, and shifts per axis


@dataclass(frozen=True)
class CorruptionScores:
    """Which images stay correct under natural changes. The field names are stored keys.

    Attributes:
        correct: `[images, 15 corruptions, 5 severities]`, in the order of `names`.
        spatially_robust: Per image, whether it is correct at every rotation and shift of the grid.
    """

    correct: Tensor
    spatially_robust: Tensor

    @property
    def names(self) -> tuple[str, ...]:
        return CORRUPTION_NAMES

    @property
    def mean_accuracy(self) -> Rate:
        """Over all corruptions and severities. Its interval counts each image once."""
        return _compute_mean_rate(self.correct)

    @property
    def spatial_accuracy(self) -> Rate:
        """Under each image's worst rotation and shift."""
        return Rate.from_mask(self.spatially_robust)

    def compute_rates(self) -> dict[str, tuple[Rate, list[Rate]]]:
        """Return per corruption the mean accuracy, and that at each severity."""
        pairs = zip(CORRUPTION_NAMES, self.correct.unbind(1), strict=True)
        return {
            name: (_compute_mean_rate(masks), list(map(Rate.from_mask, masks.T))) for name, masks in pairs
        }


def check_corruptible(shape: torch.Size) -> None:
    if shape[1] not in CHANNEL_COUNTS:
        raise InputError(f"corruptions=True requires grayscale or RGB images; got {shape[1]} channels.")
    if not importlib.util.find_spec("imagecorruptions"):
        raise InputError(f'corruptions=True requires {PACKAGE}: pip install "feint[corruptions]".')


def score_corruptions(evaluator: Evaluator, images: Tensor, labels: Tensor, seed: int) -> CorruptionScores:
    """Corrupt the model's inputs. The draws depend only on `seed` and the image, not on the model."""
    correct = torch.zeros(len(images), len(CORRUPTION_NAMES), SEVERITY_COUNT, dtype=torch.bool)
    for row, image in enumerate(to_uint8(images)):
        predictions = evaluator.predict_classes(corrupt_image(image, seed))
        correct[row] = (predictions == labels[row]).view(correct.shape[1:])
    return CorruptionScores(correct, find_spatially_robust(evaluator, images, labels))


def corrupt_image(image: Tensor, seed: int) -> Tensor:
    """Return the 75 corruptions of a `[C, H, W]` `uint8` image. A small one is padded, and cropped again."""
    from imagecorruptions import corrupt

    channel_count, height, width = image.shape
    top, left = (max(0, math.ceil((MIN_SIDE - side) / 2)) for side in (height, width))
    array = np.pad(image.permute(1, 2, 0).numpy(), ((top, top), (left, left), (0, 0)), "edge")
    image_seed, outputs = (seed + zlib.crc32(array.tobytes())) % 2**32, []
    with seed_generators(image_seed):
        for name in CORRUPTION_NAMES:
            options = {"seed": image_seed} if name in _TAKE_A_SEED else {}
            outputs += [corrupt(array, level, name, **options) for level in range(1, SEVERITY_COUNT + 1)]
    pixels = torch.from_numpy(np.stack(outputs)).permute(0, 3, 1, 2)
    pixels = to_float(pixels[:, :, top : top + height, left : left + width])
    return (
        pixels if channel_count == 3 else pixels[:, 1:2]
    )  # a mean would average the noise of three channels


def find_spatially_robust(evaluator: Evaluator, images: Tensor, labels: Tensor) -> Tensor:
    """Try the largest transformations first, so that most images that fail need few passes."""
    angle_count, shift_count = PHOTO_GRID_SIZES if is_photo_sized(images.shape) else GRID_SIZES
    shifts = torch.linspace(-1, 1, shift_count)
    grid = torch.cartesian_prod(torch.linspace(-1, 1, angle_count), shifts, shifts)
    grid = grid[grid.norm(dim=1).argsort(descending=True, stable=True)]
    is_robust, start = evaluator.predict_classes(images) == labels, 0
    while start < len(grid) and len(rows := is_robust.nonzero()[:, 0]):
        poses = grid[start : start + max(1, evaluator.batch_size // len(rows))]
        batch = images[rows].to(evaluator.device).repeat(len(poses), 1, 1, 1)
        predictions = evaluator.predict_classes(move_images(batch, poses.repeat_interleave(len(rows), 0)))
        is_robust[rows] = (predictions.view(len(poses), -1) == labels[rows]).all(0)
        start += len(poses)
    return is_robust


def move_images(images: Tensor, poses: Tensor) -> Tensor:
    """Rotate and then shift onto black. `poses` has an angle, x and y as fractions of their maxima."""
    values = {"rotate": MAX_ANGLE * poses[:, :1], "translate": MAX_SHIFT_FRACTION * poses[:, 1:]}
    matrix = compute_inverse_homography(values, len(images), *images.shape[2:])
    return warp_images(images, matrix, has_perspective=False)


def _compute_mean_rate(masks: Tensor) -> Rate:
    return Rate(int(masks.sum()), masks.numel(), len(masks))
