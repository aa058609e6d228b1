"""Finding a network's weights, and their input normalization, in a state dict or a training checkpoint."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from feint.errors import InputError, wrap_input_errors
from feint.io.tensor_files import read_tensors
from feint.models import state_keys
from feint.models.pickles import Placeholder, read_torch_file
from feint.models.state_keys import State, unwrap_key

# Where checkpoints keep the model as trained, as opposed to a teacher, a best copy or a moving average.
CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "weights", "module")
STATISTICS = ("mean", "std")
MAX_DEPTH = 8
# Counters and constants, which a state dict may have or lack.
_OPTIONAL_KEY = re.compile(
    r"(^|[./])(num_batches_tracked|n_averaged|total_ops|total_params|relative_position_index|position_ids)$"
)
_AVERAGE_KEY = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z])", re.IGNORECASE)
_TRAINING_KEY = re.compile(r"([^./]*(loss|criterion|metric)[^./]*[./]|(class|pos)_weights?$)", re.IGNORECASE)
_HEAD_KEY = re.compile(r"(head|classifier|fc|linear|temperature|logit_scale)([./]|$)")
_STATISTIC_KEY = re.compile(r"(?P<owner>.*?)(?<![a-z])(?P<name>mean|mu|std|sigma)s?_?", re.IGNORECASE)
_INPUT_QUALIFIER = re.compile(r"(_|(new|norm[a-z]*|im|img|image|imagenet|input|pixel|data|dataset|rgb)_)?")
_SETTINGS_KEY = re.compile(r"arg|param|conf|cfg|opts?/|norm|transform|preprocess|data", re.IGNORECASE)


@dataclass(frozen=True)
class StoredNormalization:
    """A `mean` and `std` found beside the weights."""

    keys: list[str]
    values: tuple[Tensor, Tensor] | None  # None if incomplete, contradictory or not for pixels in [0, 1]
    is_layer: bool  # they are buffers of a module around the network, not training settings


def read_weights(path: Path) -> State:
    """Return the entries of a safetensors or `torch.save` file, with nested keys joined by "/"."""
    if not path.is_file():
        raise InputError(f"There is no weights file {path}.")
    content = read_tensors(path) if path.suffix.lower() == ".safetensors" else read_torch_file(path)
    entries = dict(_flatten_entries(content, (), set()))
    if not any(isinstance(value, Tensor) for value in entries.values()):
        raise InputError(
            f"{path} holds no weights, or holds them in a Python object, which feint never unpickles. "
            "Save the model's state_dict() with torch.save or safetensors."
        )
    return entries


def load_weights(
    net: nn.Module, entries: State, path: Path, root_key: str | None = None, ignored: Collection[str] = ()
) -> StoredNormalization | None:
    """Fill `net` from the one complete set of its weights in `entries`, and return any stored normalization.

    `root_key` is the user's choice among several sets. The file may have the `ignored` keys in addition.
    """
    own_state = net.state_dict()
    # Wrapper names stay where a network needs them to tell its own keys apart.
    simplify_key = unwrap_key if len(set(map(unwrap_key, own_state))) == len(own_state) else str
    own_keys = {simplify_key(key): key for key in own_state}
    layout = {key: own_state[own_key] for key, own_key in own_keys.items()}
    entries = _multiply_pruning_masks({simplify_key(key): value for key, value in entries.items()}, layout)
    uses_checkpoint_keys = not _find_prefixes(entries, layout)
    if uses_checkpoint_keys:
        layout = state_keys.convert_to_checkpoint_keys(net, layout)
    prefix = _choose_prefix(entries, layout, path, root_key)
    state = _select_state(entries, prefix, layout)
    used = {*(prefix + key for key in layout), *ignored}
    copies = tuple(other for other in _find_prefixes(entries, layout) if not prefix.startswith(other))
    others = {key: value for key, value in entries.items() if key not in used and not key.startswith(copies)}
    normalization = _find_normalization(others, prefix)
    used.update(normalization.keys if normalization else ())
    unused = {key: value for key, value in others.items() if isinstance(value, Tensor) and key not in used}
    _check_unused_tensors(unused, prefix, state, path, check_siblings=root_key is None)
    with wrap_input_errors(f"{path} does not fit this model"):
        if uses_checkpoint_keys:
            state = state_keys.convert_from_checkpoint_keys(net, state)
        state_keys.load_state(net, own_state | {own_keys[key]: value for key, value in state.items()})
    return normalization


def find_statistic_names(net: nn.Module) -> list[str]:
    """Return the names of the tensors with which `net` appears to normalize its own input."""
    return [name for name, _ in (*net.named_buffers(), *net.named_parameters()) if _parse_statistic_key(name)]


def _flatten_entries(value: Any, parts: tuple[str, ...], ancestors: set[int]) -> Iterator[tuple[str, Any]]:
    is_nested = isinstance(value, list | tuple) and not all(isinstance(item, Real | str) for item in value)
    is_container = is_nested or isinstance(value, Mapping)
    is_module = isinstance(value, Placeholder) and "_parameters" in value
    if is_module and not value.keys() & {"mean", "transforms"}:
        return  # a pickled module, whose code is unknown, other than a transform such as `Normalize`
    if not is_container or not value or (parts and parts[-1].endswith("_extra_state")):
        yield "/".join(parts), value
    elif len(parts) < MAX_DEPTH and id(value) not in ancestors:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten_entries(item, (*parts, str(key)), ancestors | {id(value)})


def _multiply_pruning_masks(entries: State, layout: State) -> State:
    """Let the checkpoint of a pruned network fill a plain one."""
    if not any(key.endswith("_mask") and f"{key.removesuffix('_mask')}_orig" in layout for key in layout):
        for key in [key.removesuffix("_orig") for key in entries if key.endswith("_orig")]:
            if key not in entries and f"{key}_mask" in entries:
                entries[key] = entries.pop(f"{key}_orig") * entries.pop(f"{key}_mask")
    return entries


def _format_key(key: str) -> str:
    return key.replace("/", ".").removesuffix(".")


def _list_required_keys(layout: State) -> list[str]:
    return [key for key in layout if not _OPTIONAL_KEY.search(key)]


def _list_prefixes(entries: State, key: str) -> list[str]:
    return [name.removesuffix(key) for name in entries if f".{name}".endswith((f".{key}", f"/{key}"))]


def _find_prefixes(entries: State, layout: State) -> list[str]:
    """Return every prefix under which `entries` has all keys of `layout`."""
    required = _list_required_keys(layout)
    prefixes = _list_prefixes(entries, required[0]) if required else [""]
    return [prefix for prefix in prefixes if all(prefix + key in entries for key in required)]


def _select_state(entries: State, prefix: str, layout: State) -> State:
    return {key: entries[prefix + key] for key in layout if prefix + key in entries}


def _choose_prefix(entries: State, layout: State, path: Path, root_key: str | None) -> str:
    if root_key is not None:
        root = f"{root_key}."
        entries = {key: value for key, value in entries.items() if f"{_format_key(key)}.".startswith(root)}
        if not entries:
            raise InputError(f"{path} has no key {root_key!r}.")
    prefixes = _find_prefixes(entries, layout)
    if not prefixes:
        required = _list_required_keys(layout)
        partial = [prefix for key in (required[0], required[-1]) for prefix in _list_prefixes(entries, key)]
        missing = ([key for key in required if prefix + key not in entries] for prefix in ["", *partial])
        raise InputError(f"{path} does not fit this model: it lacks {min(missing, key=len)[0]!r}.")
    shapes = {key: part.shape for key, part in layout.items() if torch.is_tensor(part) and not is_lazy(part)}

    def rank_prefix(prefix: str) -> tuple[bool, ...]:
        return (
            all(getattr(entries.get(prefix + key), "shape", shape) == shape for key, shape in shapes.items()),
            _format_key(prefix) == root_key,
            not _AVERAGE_KEY.search(prefix),
            set(_format_key(prefix).split(".")) <= {"", *CHECKPOINT_KEYS},
        )

    best_rank = max(map(rank_prefix, prefixes))
    prefixes = [prefix for prefix in prefixes if rank_prefix(prefix) == best_rank]
    first, *rest = (_select_state(entries, prefix, layout) for prefix in prefixes)
    tensors = {key: value for key, value in first.items() if isinstance(value, Tensor)}
    if not all(torch.equal(value, other.get(key, value)) for other in rest for key, value in tensors.items()):
        keys = [_format_key(prefix) for prefix in prefixes]
        raise InputError(
            f"{path} holds different weights for this model under {', '.join(map(repr, keys))}. "
            f"Choose one: weights='{path}:{keys[-1]}'."
        )
    return prefixes[0]


def _check_unused_tensors(unused: State, prefix: str, state: State, path: Path, check_siblings: bool) -> None:
    """Refuse tensors that may take part in the forward pass, without which the model would be another."""
    parent = re.sub(r"[^./]*[./]$", "", prefix)
    weights = [value for value in state.values() if isinstance(value, Tensor) and value.ndim]
    for key, value in unused.items():
        if _OPTIONAL_KEY.search(key) or _AVERAGE_KEY.search(key.removeprefix(prefix)):
            continue
        if key.startswith(prefix):
            if not _TRAINING_KEY.match(name := key.removeprefix(prefix)):
                raise InputError(f"{path} does not fit this model: it has an unknown {name!r}.")
        elif check_siblings and weights and key.startswith(parent):
            name = key.removeprefix(parent)
            is_layer = name.endswith("weight") and value.ndim > 1 and not _TRAINING_KEY.match(name)
            reads_output = is_layer and value.shape[1] == len(weights[-1])
            writes_input = is_layer and value.ndim == 4 and weights[0].shape[1:2] == value.shape[:1]
            if _HEAD_KEY.match(name) or reads_output or writes_input:
                raise InputError(
                    f"{path} has {_format_key(key)!r} beside this model's weights, which may be a layer "
                    "before or after it. Give the whole network as the model, or ignore that layer: "
                    f"weights='{path}:{_format_key(prefix)}'."
                )


def _parse_statistic_key(key: str) -> tuple[str, str] | None:
    """Return the owner, and "mean" or "std", of a key such as `normalizer.new_mean`, not `running_mean`."""
    match = _STATISTIC_KEY.fullmatch(key)
    if not match or not _INPUT_QUALIFIER.fullmatch(re.split(r"[./]", match["owner"])[-1].lower()):
        return None
    return match["owner"], "mean" if match["name"].lower() in ("mean", "mu") else "std"


def _find_normalization(others: State, prefix: str) -> StoredNormalization | None:
    """Pair the statistics in the network's own state dict, and those in the training settings."""
    container = prefix.rpartition("/")[0]
    owners: dict[str, dict[str, str]] = {}
    layer_keys = set()
    for key, value in others.items():
        if value is None or isinstance(value, bool) or not (parsed := _parse_statistic_key(key)):
            continue
        owner, name = parsed
        is_layer = isinstance(value, Tensor) and key.rpartition("/")[0] == container
        if not is_layer and "/" in owner and not _SETTINGS_KEY.search(owner):
            continue  # a metric
        if isinstance(value, Tensor) and (value.numel() > 4 and "norm" not in owner.lower()):
            continue  # feature statistics
        if _TRAINING_KEY.search(owner) or re.search(r"(de|un|inv_?)norm", owner):
            continue
        owners.setdefault(owner, {})[name] = key
        if is_layer:
            layer_keys.add(key)
    # A lone `sigma` or `mu` in the settings is a hyperparameter.
    pairs = [pair for pair in owners.values() if len(pair) == 2 or layer_keys & set(pair.values())]
    keys = [key for pair in pairs for key in pair.values()]
    if not keys:
        return None
    decoded = ([_decode_statistic(others.get(pair.get(name, ""))) for name in STATISTICS] for pair in pairs)
    values = [(mean, std) for mean, std in decoded if mean is not None and std is not None and std.min() > 0]
    are_equal = all(all(map(are_statistics_equal, values[0], pair)) for pair in values)
    is_clear = are_equal and len(values) == len(pairs)
    return StoredNormalization(keys, values[0] if is_clear else None, bool(layer_keys))


def _decode_statistic(value: Any) -> Tensor | None:
    try:
        values = torch.as_tensor(value, dtype=torch.float32).reshape(-1, 1, 1)
    except (TypeError, ValueError, RuntimeError):
        return None
    return values if len(values) in (1, 3, 4) and ((values >= 0) & (values <= 1)).all() else None


def are_statistics_equal(first: Tensor, second: Tensor) -> bool:
    """Compare per-channel values, of which a single one stands for every channel."""
    broadcasts = len(first) == len(second) or 1 in (len(first), len(second))
    return broadcasts and torch.allclose(first.cpu().float(), second.cpu().float(), atol=1e-6)
