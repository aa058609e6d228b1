"""`Compose`, the transformation that `survive=` describes, and its parser."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor

from feint.errors import InputError, check_choice
from feint.io.pixels import CHANNEL_COUNTS, convert_to_image, convert_to_tensor, to_uint8
from feint.rng import sample_uniform, select_generator
from feint.transforms import differentiable, pillow
from feint.transforms.base import UserTransform
from feint.transforms.ranges import (
    GEOMETRIC_NAMES,
    PARAM_SPECS,
    PRINTER_NAMES,
    ParamValues,
    Range,
    parse_range,
)
from feint.transforms.resamplers import DEFAULT_RESAMPLER, RESAMPLERS

PRESETS = {
    "camera": "scale=0.8:1.2,rotate=22.5,translate,blur,brightness,noise,jpeg",
    "print": f"camera,{','.join(PRINTER_NAMES)}",
}
SYNONYMS = {"color": "colour", "rotation": "rotate", "shift": "translate"}


class ComposeParams(NamedTuple):
    values: ParamValues
    user_params: list[Any]
    generator: torch.Generator  # for per-pixel noise, whose shape depends on the images, and resampling error


@dataclass(frozen=True)
class Compose:
    """A `Transform` in the order of a capture: built-in scene transformations, the user's, noise and JPEG.

    Attributes:
        ranges: The parameter range of each built-in transformation.
        user_transforms: The user's transforms and functions, in the order given.
        overshoot: Samples from a range widened by this fraction on each side, clamped to its bounds.
    """

    ranges: dict[str, Range] = field(default_factory=dict)
    user_transforms: tuple[UserTransform, ...] = ()
    overshoot: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.ranges or self.user_transforms)

    def __str__(self) -> str:
        """Format for `parse_transform`. A user's transform is only named."""
        ranges = [f"{name}={low:g}:{high:g}" for name, (low, high) in self.ranges.items()]
        return ",".join(ranges + [f"{transform.name}()" for transform in self.user_transforms])

    @property
    def resamplers(self) -> list[str]:
        """The names of the implementations that can give different images."""
        return list(RESAMPLERS) if self.ranges.keys() & GEOMETRIC_NAMES else [DEFAULT_RESAMPLER]

    def check_channel_count(self, channel_count: int) -> None:
        if self and channel_count not in CHANNEL_COUNTS:
            raise InputError(f"survive requires grayscale or RGB images; got {channel_count} channels.")

    def select_generator(self, generator: torch.Generator, device: torch.device) -> torch.Generator:
        """Return the generator for `sample_params` in a step. A user's transform gets one on the CPU."""
        return generator if self.user_transforms else select_generator(generator, device)

    def oversample_bounds(self, overshoot: float = 0.1) -> Self:
        """Return a copy for optimization. Adversarial examples fail most often at the bounds of a range."""
        return replace(self, overshoot=overshoot)

    def sample_values(self, sample_count: int, generator: torch.Generator) -> ParamValues:
        """Sample the parameters of the built-in transformations."""
        values = {}
        for name, (low, high) in self.ranges.items():
            uniform = sample_uniform(generator, sample_count, PARAM_SPECS[name].dimension_count)
            fraction = ((1 + 2 * self.overshoot) * uniform - self.overshoot).clamp(0, 1)
            values[name] = low + (high - low) * fraction
        return values

    def sample_params(self, sample_count: int, generator: torch.Generator) -> ComposeParams:
        values = self.sample_values(sample_count, generator)
        return ComposeParams(values, self._sample_user_params(sample_count, generator), generator)

    def transform_batch(self, images: Tensor, params: ComposeParams) -> Tensor:
        images = differentiable.transform_scene(images, params.values, self.ranges, params.generator)
        images = self._apply_user_transforms_and_noise(images, params)
        if "jpeg" in params.values:
            images = differentiable.simulate_jpeg(images, params.values["jpeg"])
        return images

    def transform_with_pillow(
        self,
        image: Image.Image,
        generator: torch.Generator,
        values: ParamValues | None = None,
        resampler: str = DEFAULT_RESAMPLER,
    ) -> Image.Image:
        """Transform one image independently of `transform_batch`. `values` are sampled unless given."""
        values = self.sample_values(1, generator) if values is None else values
        image = pillow.transform_scene(image, values, RESAMPLERS[resampler])
        if self.user_transforms or "noise" in values:
            params = ComposeParams(values, self._sample_user_params(1, generator), generator)
            pixels = self._apply_user_transforms_and_noise(convert_to_tensor(image)[None] / 255, params)
            image = convert_to_image(to_uint8(pixels[0].detach()))
        return pillow.compress_jpeg(image, float(values["jpeg"])) if "jpeg" in values else image

    def transform_pixels(
        self, pixels: Tensor, generator: torch.Generator, resampler: str = DEFAULT_RESAMPLER
    ) -> Tensor:
        """As `transform_with_pillow`, for one `[C, H, W]` image in [0, 1]."""
        image = self.transform_with_pillow(convert_to_image(to_uint8(pixels)), generator, None, resampler)
        return convert_to_tensor(image) / 255

    def render_with_pillow(
        self,
        image: Image.Image,
        preprocess: Callable[[Image.Image], Tensor],
        sample_count: int,
        generator: torch.Generator,
        resampler: str = DEFAULT_RESAMPLER,
    ) -> Tensor:
        """Return the model inputs for `sample_count` random transformations of `image`."""
        values = self.sample_values(sample_count, generator)
        samples = ({name: value[i : i + 1] for name, value in values.items()} for i in range(sample_count))
        inputs = [
            preprocess(self.transform_with_pillow(image, generator, sample, resampler)) for sample in samples
        ]
        return torch.stack(inputs) / 255

    def compute_fingerprints(
        self, images: Tensor, hash_component: Callable[[object], bytes]
    ) -> Iterator[Tensor | bytes]:
        """Yield the user's transforms' part of the run hash. Of a function, only the output counts."""
        for transform in self.user_transforms:
            yield transform.compute_fingerprint(images)
            if transform.has_params:
                yield hash_component(transform.component)

    def _sample_user_params(self, sample_count: int, generator: torch.Generator) -> list[Any]:
        return [transform.sample_params(sample_count, generator) for transform in self.user_transforms]

    def _apply_user_transforms_and_noise(self, images: Tensor, params: ComposeParams) -> Tensor:
        for transform, user_params in zip(self.user_transforms, params.user_params, strict=True):
            images = transform.transform_batch(images, user_params)
        if "noise" in params.values:
            images = differentiable.add_gaussian_noise(images, params.values["noise"], params.generator)
        return images


def parse_transform(survive: Any) -> Compose:
    """Parse `"rotate=30,jpeg"`, `{"rotate": (-30, 30)}`, a `Transform`, a function, or a list of those."""
    if survive is None or isinstance(survive, Compose):
        return survive or Compose()
    if isinstance(survive, str):
        entries = (entry.partition("=") for entry in survive.split(",") if entry.strip())
        survive = {name: bounds.split(":") if bounds else None for name, _, bounds in entries}
    if isinstance(survive, Mapping):
        parts = [_parse_entry(str(name).strip(), bounds) for name, bounds in survive.items()]
    elif isinstance(survive, list | tuple) and not hasattr(survive, "transform_batch"):  # a NamedTuple
        parts = [parse_transform(part) for part in survive]
    else:
        return Compose(user_transforms=(UserTransform(survive),))
    ranges = {name: bounds for part in parts for name, bounds in part.ranges.items()}
    user_transforms = tuple(transform for part in parts for transform in part.user_transforms)
    return Compose({name: ranges[name] for name in PARAM_SPECS if name in ranges}, user_transforms)


def parse_stored_transform(survive: str) -> Compose:
    """Parse the built-in transformations in a formatted `Compose`, and skip the user's."""
    return parse_transform([entry for entry in survive.split(",") if not entry.endswith("()")])


def _parse_entry(name: str, bounds: Any) -> Compose:
    if name.endswith("()"):
        raise InputError(f"A result cannot store the code of the transformation {name}; pass survive= again.")
    name = SYNONYMS.get(name.lower(), name.lower())
    check_choice("A transformation in survive", name, [*PARAM_SPECS, *PRESETS])
    if name not in PRESETS:
        return Compose({name: parse_range(name, bounds)})
    if bounds is not None:
        raise InputError(f'The preset {name} takes no range; override one of its parts: "{name},rotate=10".')
    return parse_transform(PRESETS[name])
