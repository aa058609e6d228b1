"""Reuse of a model's profile in later jobs, while the model's structure and attributes stay the same."""

from collections.abc import Hashable
from dataclasses import replace
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from feint.execution.profile import ModelProfile, ProfileDepth, build_profile, update_probe
from feint.models.adapters import CallableAdapter
from feint.models.classifier import Classifier
from feint.models.outputs import OutputKind

_SCALAR_TYPES = {bool, int, float, str}
_BASE_ATTRIBUTES = frozenset(vars(nn.Module()))
_profiles = WeakKeyDictionary[nn.Module, dict[ProfileDepth, tuple[object, ModelProfile]]]()


def get_profile(
    original: Classifier, classifier: Classifier, sample: Tensor, depth: ProfileDepth
) -> ModelProfile:
    """Return the profile of `classifier`, which is `original` or its copy on another device.

    Only the profile of a deterministic model that returns logits is reused, and its probe images always run
    again. A job that claims robustness reuses nothing.
    """
    modules = original.list_modules()[1:]
    # A function's closure can change unseen, and a module that defines `__eq__` cannot be a key.
    is_opaque = any(isinstance(module, CallableAdapter) for module in modules) or not isinstance(
        original.net, Hashable
    )
    if depth is ProfileDepth.THOROUGH or is_opaque:
        return build_profile(classifier, sample, depth)
    weight, entries = classifier.get_first_weight(), _profiles.setdefault(original.net, {})
    declarations = (
        id(classifier.output),
        classifier.task,
        classifier.max_batch_size,
        classifier.classes is None,
    )
    inputs = sample.shape[1:], weight.device, weight.dtype, classifier.mean is None, classifier.std is None
    key = declarations, inputs, [_describe_module(module) for module in modules]
    cached_key, cached = entries.pop(depth, (None, None))
    profile = update_probe(classifier, cached, sample, depth) if cached and cached_key == key else None
    profile = profile or build_profile(classifier, sample, depth)
    if profile.output_kind is OutputKind.LOGITS and not (profile.is_random or profile.depends_on_batch):
        # Without the user's images, which the cache must not keep.
        entries[depth] = key, replace(profile, probe_images=sample.new_empty(0))
    return profile


def _describe_module(module: nn.Module) -> list[object]:
    """Return a module's type and settings, such as a dropout rate or its hooks, but no weight."""
    description: list[object] = [type(module), *module._forward_hooks, *module._forward_pre_hooks]
    attributes = vars(module)
    for name in attributes.keys() - _BASE_ATTRIBUTES:
        value = attributes[name]
        description.append(value if type(value) in _SCALAR_TYPES else id(value))
    return description + [buffer is None for buffer in module._buffers.values()]
