"""Placing a patch on images: differentiably for optimization, and with Pillow for scoring."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from feint.devices import call_with_mps_fallback, get_constant, move_to_device
from feint.errors import InputError, check_choice
from feint.io.pixels import convert_to_image, convert_to_tensor, to_uint8
from feint.rng import sample_uniform
from feint.transforms.compose import Compose, ComposeParams, parse_transform
from feint.transforms.ranges import PARAM_SPECS, PRINTER_NAMES

POSE_NAMES = ("scale", "rotate")
SCENE_NAMES = PARAM_SPECS.keys() - {*PRINTER_NAMES, *POSE_NAMES, "translate"}

Box = tuple[int, int, int, int]  # left, top, right, bottom


class Pose(NamedTuple):
    scale: Tensor  # [N, 1]
    angle: Tensor  # [N, 1], in degrees
    position: Tensor  # [N, 2], x and y as fractions of the range that keeps the unrotated patch inside


PatchParams = tuple[list[tuple[ComposeParams, Pose]], ComposeParams]  # for each copy, and for the scene


def parse_patch_transform(survive: Any) -> Compose:
    """Parse `survive` on top of the default ranges of a patch's scale and angle."""
    return parse_transform(["scale=0.8:1.2,rotate=22.5", survive])


@dataclass(frozen=True)
class PatchPlacement:
    """A `Transform` that pastes a patch at a random position, angle and scale (Brown et al. 2017).

    Attributes:
        patches: `[N, C, size, size]` pixels, one patch per image. The Pillow methods use the first.
        shape: "square" or "round".
        transform: Its scale, rotation and printer transformations apply to the patch, and the others to
            the whole scene.
        copy_count: The number of copies that `transform_batch` pastes on each image.
    """

    patches: Tensor
    shape: str
    transform: Compose
    copy_count: int = 1

    def __post_init__(self) -> None:
        check_choice("shape", self.shape, ("square", "round"))
        if "perspective" in self.transform.ranges:
            raise InputError("A patch is placed without perspective; remove perspective from survive.")

    def check_image_size(self, height: int, width: int) -> None:
        max_size = self.patches.shape[3] * self.transform.ranges.get("scale", (1, 1))[1]
        if max_size > min(height, width):
            raise InputError(
                f"A patch of up to {max_size:.0f} pixels does not fit {height}×{width} images; "
                "pass a smaller size, or a smaller scale in survive."
            )

    def sample_params(self, sample_count: int, generator: torch.Generator) -> PatchParams:
        printer = self._select_ranges(PRINTER_NAMES)
        copies = [
            (printer.sample_params(sample_count, generator), self._sample_pose(sample_count, generator))
            for _ in range(self.copy_count)
        ]
        return copies, self._get_scene_transform().sample_params(sample_count, generator)

    def transform_batch(self, images: Tensor, params: PatchParams) -> Tensor:
        copies, scene_params = params
        alpha = _get_alpha(self.shape, self.patches.shape[3], images.device).expand(len(images), -1, -1, -1)
        for printer_params, pose in copies:
            printed = self._select_ranges(PRINTER_NAMES).transform_batch(self.patches, printer_params)
            premultiplied = torch.cat([printed * alpha, alpha], 1)
            grid, indices = self._compute_window(pose, images)
            layer = call_with_mps_fallback(F.grid_sample, premultiplied, grid, align_corners=False).flatten(2)
            pixels, indices = images.flatten(2), indices[:, None].expand(-1, images.shape[1], -1)
            window = torch.addcmul(layer[:, :-1], pixels.gather(2, indices), 1 - layer[:, -1:])
            images = pixels.scatter(2, indices, window).view(images.shape)
        return self._get_scene_transform().transform_batch(images, scene_params)

    def transform_with_pillow(self, pixels: Tensor, generator: torch.Generator) -> Tensor:
        """Transform one `[C, H, W]` image independently of `transform_batch`."""
        image = convert_to_image(to_uint8(pixels))
        patch, box = self._pose_patch(pixels.shape[1:], self._select_ranges(PRINTER_NAMES), generator)
        image.paste(patch.convert(image.mode), box, patch.getchannel("A"))
        return convert_to_tensor(self._get_scene_transform().transform_with_pillow(image, generator)) / 255

    def paste_on_image(
        self,
        image: Image.Image,
        input_size: Sequence[int],
        map_box: Callable[[Box], Sequence[int]],
        generator: torch.Generator,
    ) -> Image.Image:
        """Sample a pose in the model's input, and paste the patch where `map_box` puts that in `image`."""
        patch, box = self._pose_patch(input_size, Compose(), generator)
        left, top, right, bottom = map_box(box)
        patch = patch.resize((max(1, right - left), max(1, bottom - top)), Image.Resampling.LANCZOS)
        result = image.copy()
        result.paste(patch.convert(image.mode), (left, top), patch.getchannel("A"))
        return result

    def render_patch(self) -> Image.Image:
        """Return the patch with its shape as the alpha channel."""
        patch = convert_to_image(to_uint8(self.patches[0]))
        patch.putalpha(_draw_alpha(self.shape, patch.width))
        return patch

    def _pose_patch(
        self, image_size: Sequence[int], printer: Compose, generator: torch.Generator
    ) -> tuple[Image.Image, Box]:
        """Return the patch after printing, scaling and rotation, and its box in the image."""
        pose = self._sample_pose(1, generator)
        patch = printer.transform_with_pillow(convert_to_image(to_uint8(self.patches[0])), generator)
        patch.putalpha(_draw_alpha(self.shape, patch.width))
        side = max(1, round(patch.width * float(pose.scale)))
        patch = patch.resize((side, side), Image.Resampling.BILINEAR)
        patch = patch.rotate(float(pose.angle), Image.Resampling.BILINEAR, expand=True)
        x, y = self._compute_corner(pose, image_size)[0].tolist()
        left, top = round(x + (side - patch.width) / 2), round(y + (side - patch.height) / 2)
        return patch, (left, top, left + patch.width, top + patch.height)

    def _compute_window(self, pose: Pose, images: Tensor) -> tuple[Tensor, Tensor]:
        """For the pixels around each patch, return their coordinates in it (edges at ±1) and flat indices."""
        size, (height, width) = self.patches.shape[3], images.shape[2:]
        side = math.ceil(math.sqrt(2) * (size + 1) * self.transform.ranges["scale"][1]) + 2
        tensors = pose.scale, pose.angle, self._compute_corner(pose, images.shape[2:])
        scale, angle, corner = (move_to_device(tensor, images.device)[:, :, None] for tensor in tensors)
        radius = scale * size / 2
        center = corner + radius

        def list_pixels(axis: int, length: int) -> Tensor:
            start = (center[:, axis] - side / 2).round().clamp(0, max(0, length - side)).long()
            return start + torch.arange(min(side, length), device=images.device)

        columns, rows = list_pixels(0, width)[:, None], list_pixels(1, height)[:, :, None]
        x, y = columns + 0.5 - center[:, :1], rows + 0.5 - center[:, 1:]
        cos, sin = angle.deg2rad().cos() / radius, angle.deg2rad().sin() / radius
        return torch.stack([cos * x - sin * y, sin * x + cos * y], 3), (rows * width + columns).flatten(1)

    def _compute_corner(self, pose: Pose, image_size: Sequence[int]) -> Tensor:
        """Return the top left corner before rotation, as `[N, 2]` x and y in pixels."""
        return (
            get_constant(tuple(image_size[::-1]), pose.scale.device) - self.patches.shape[3] * pose.scale
        ) * pose.position

    def _sample_pose(self, sample_count: int, generator: torch.Generator) -> Pose:
        values = self._select_ranges(POSE_NAMES).sample_values(sample_count, generator)
        return Pose(values["scale"], values["rotate"], sample_uniform(generator, sample_count, 2))

    def _select_ranges(self, names: Collection[str]) -> Compose:
        ranges = {name: bounds for name, bounds in self.transform.ranges.items() if name in names}
        return Compose(ranges, overshoot=self.transform.overshoot)

    def _get_scene_transform(self) -> Compose:
        return replace(self.transform, ranges=self._select_ranges(SCENE_NAMES).ranges)


def _draw_alpha(shape: str, size: int) -> Image.Image:
    alpha = Image.new("L", (size, size), 255 if shape == "square" else 0)
    ImageDraw.Draw(alpha).ellipse((0, 0, size - 1, size - 1), fill=255)
    return alpha


@functools.cache  # a CUDA graph may refer to the tensor
def _get_alpha(shape: str, size: int, device: torch.device) -> Tensor:
    return (convert_to_tensor(_draw_alpha(shape, size)) / 255).to(device)
