"""The `Transform` protocol, and the adapter that checks a user's implementation of it."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from feint.errors import InputError, wrap_input_errors
from feint.io.pixels import to_uint8
from feint.rng import create_generator, seed_generators
from feint.transforms.differentiable import clamp_pixels

EXAMPLE_NAMES = {"survive": '"scale,rotate" or "camera"', "augment": '"auto" or "flip,shift"'}


@runtime_checkable
class Transform(Protocol):
    """A random, differentiable image transformation with separate parameters for each sample.

    Pass one as `survive=`, alone or in a list with the names of built-in transformations, for expectation
    over transformation (EOT; Athalye et al. 2018, "Synthesizing Robust Adversarial Examples").
    """

    def sample_params(self, sample_count: int, generator: torch.Generator) -> Any:
        """Sample the parameters for one batch.

        Args:
            sample_count: The number of images in the batch.
            generator: The CPU generator to sample from.

        Returns:
            Any object. Tensors, also in lists, tuples and dicts, are moved to the images' device.
        """

    def transform_batch(self, images: Tensor, params: Any) -> Tensor:
        """Transform each image with its own parameters.

        Args:
            images: `[N, C, H, W]` pixels in [0, 1].
            params: The result of `sample_params(N, generator)`.

        Returns:
            A tensor of the same shape, differentiable with respect to `images`. It is clamped to [0, 1].
        """


@dataclass(frozen=True)
class UserTransform:
    """Runs a user's `Transform`, or a function of a batch, and checks its output.

    The global generators are seeded from `generator` for each call. Code that samples from them is then
    reproducible, gets fresh values for scoring, and leaves the caller's random state unchanged.
    """

    component: Any
    argument: str = "survive"  # its name in error messages

    def __post_init__(self) -> None:
        if isinstance(self.component, type):
            raise InputError(
                f"{self.argument} got the class {self.name}; pass an instance, as in {self.name}()."
            )
        missing = [name for name in ("sample_params", "transform_batch") if not hasattr(self.component, name)]
        if len(missing) == 1:
            raise InputError(
                f"{self.name} in {self.argument} is not a Transform: it has no {missing[0]} method."
            )
        if missing and not callable(self.component):
            raise InputError(
                f"{self.argument} cannot be {self.component!r}; pass names such as "
                f"{EXAMPLE_NAMES[self.argument]}, a Transform, or a function of a batch."
            )

    @property
    def name(self) -> str:
        """The name of the function or class. Format 1 stores a callable object as "function"."""
        fallback = type(self.component).__name__ if self.has_params else "function"
        return getattr(self.component, "__name__", fallback)

    @property
    def has_params(self) -> bool:
        return hasattr(self.component, "sample_params") or hasattr(self.component, "transform_batch")

    def sample_params(self, sample_count: int, generator: torch.Generator) -> tuple[int, Any]:
        """Return a seed for `transform_batch`, and the component's parameters."""
        sampling_seed, seed = torch.randint(2**62, (2,), generator=generator).tolist()
        if not self.has_params:
            return seed, None
        with seed_generators(sampling_seed), wrap_input_errors(f"{self.name}.sample_params failed"):
            return seed, self.component.sample_params(sample_count, generator)

    def transform_batch(self, images: Tensor, params: tuple[int, Any]) -> Tensor:
        return clamp_pixels(self.call_component(images, params))

    def call_component(self, images: Tensor, params: tuple[int, Any]) -> Tensor:
        """Return the checked output, before it is clamped to [0, 1]."""
        seed, component_params = params
        component_params = tree_map_only(Tensor, lambda tensor: tensor.to(images.device), component_params)
        method = (
            f"{self.name}.transform_batch"
            if self.has_params
            else f"The function {self.name} in {self.argument}"
        )
        contract = f"It must take and return pixels of shape {list(images.shape)}."
        with seed_generators(seed, images.device), wrap_input_errors(f"{method} failed", contract):
            if self.has_params:
                output = self.component.transform_batch(images.clone(), component_params)
            else:
                output = self.component(images.clone())
        if not isinstance(output, Tensor) or output.shape != images.shape:
            actual = f"shape {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise InputError(f"{method} returned {actual}. {contract}")
        if images.requires_grad and not output.requires_grad:
            raise InputError(f"{method} detached its output. It must keep the gradient of the images.")
        if not output.isfinite().all():
            raise InputError(f"{method} returned NaN or infinite values.")
        return output.to(images)

    @torch.no_grad()
    def compute_fingerprint(self, images: Tensor) -> Tensor:
        """Return the output for fixed parameters, which identifies the user's code in the run hash."""
        _, component_params = self.sample_params(len(images), create_generator(0))
        return to_uint8(self.transform_batch(images, (0, component_params)))
