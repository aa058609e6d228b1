"""The keys under which a network's tensors are stored, where they differ from those of `state_dict()`."""

import copy
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from feint.models.copying import copy_module

_WRAPPER_NAME = re.compile(r"(?<![^./])(module|_orig_mod)\.")  # DataParallel and torch.compile
REPARAMETRIZATION_HOOKS = (prune.BasePruningMethod, WeightNorm, SpectralNorm)
# From the attribute names of Transformers 5.27, which 5.0 does not know, to checkpoint keys. Order matters.
_ATTRIBUTE_RENAMES = (
    (r"^(vit|deit|beit|ijepa)\.layers\.", r"\1.encoder.layer."),
    (r"^((vit|deit|beit|ijepa|swin)\..*)mlp\.fc1\.", r"\1intermediate.dense."),
    (r"^((vit|deit|beit|ijepa|swin)\..*)mlp\.fc2\.", r"\1output.dense."),
    (r"attention\.q_proj\.", "attention.attention.query."),
    (r"attention\.k_proj\.", "attention.attention.key."),
    (r"attention\.v_proj\.", "attention.attention.value."),
    (r"attention\.o_proj\.", "attention.output.dense."),
    (r"^(swin\..*attention)\.(attention|relative_position_bias)\.", r"\1.self."),
    (r"^(beit\..*\d)\.relative_position_bias\.", r"\1.attention.attention.relative_position_bias."),
)

State = dict[str, Any]


def unwrap_key(key: str) -> str:
    return _WRAPPER_NAME.sub("", key)


def unwrap_network(net: nn.Module) -> nn.Module:
    """Return the network inside `DataParallel`, `DistributedDataParallel` or `torch.compile`."""
    if isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_network(net.module)
    original = dict(net.named_children()).get("_orig_mod")
    return net if original is None else unwrap_network(original)


def load_state(net: nn.Module, state: State) -> None:
    """Call `load_state_dict` with the module versions of `net`, which files lack and MNASNet requires."""
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(net.state_dict(), "_metadata", None)
    net.load_state_dict(versioned)


def compute_effective_weights(net: nn.Module) -> tuple[dict[str, Tensor], list[str]]:
    """Return the pruned and parametrized weights under plain keys, and the keys they are computed from."""
    weights: dict[str, Tensor] = {}
    source_prefixes: list[str] = []
    with torch.no_grad():
        for path, module in net.named_modules(remove_duplicate=False):
            prefix = f"{path}." if path else ""
            for hook in module._forward_pre_hooks.values():
                if isinstance(hook, prune.BasePruningMethod):
                    name, weight = hook._tensor_name, hook.apply_mask(module)
                elif isinstance(hook, WeightNorm):
                    name, weight = hook.name, hook.compute_weight(module)
                elif isinstance(hook, SpectralNorm):
                    name, weight = hook.name, hook.compute_weight(module, do_power_iteration=False)
                else:
                    continue
                weights[prefix + name] = weight
                source_prefixes += [f"{prefix}{name}_{suffix}" for suffix in ("orig", "mask", "g", "u", "v")]
            if parametrize.is_parametrized(module):
                # A copy in eval mode: in train mode, spectral normalization updates its buffers.
                for name, function in copy_module(module.get_submodule("parametrizations")).named_children():
                    weights[prefix + name] = function.eval()()
                source_prefixes.append(f"{prefix}parametrizations.")
    prefixes = tuple(source_prefixes)
    return weights, [key for key in net.state_dict() if key.startswith(prefixes)] if prefixes else []


def convert_to_checkpoint_keys(net: nn.Module, state: State) -> State:
    """Give the Transformers models in `net` the keys of `save_pretrained`, which outlast its versions."""
    return _convert_submodels(net, state, _revert_conversions)


def convert_from_checkpoint_keys(net: nn.Module, state: State) -> State:
    """Undo `convert_to_checkpoint_keys`."""
    return _convert_submodels(net, state, _apply_conversions)


def rename_attribute_keys(state: State) -> State:
    """Give checkpoint keys to the `state_dict()` of a ViT-like model from a later Transformers version."""
    renamed = dict(state)
    for pattern, replacement in _ATTRIBUTE_RENAMES:
        renamed = {re.sub(pattern, replacement, key): value for key, value in renamed.items()}
    return renamed


def _convert_submodels(net: nn.Module, state: State, convert: Callable[[Any, State], State]) -> State:
    converted = dict(state)
    for prefix, model in _find_transformers_models(net):
        part = {key.removeprefix(prefix): converted.pop(key) for key in state if key.startswith(prefix)}
        converted |= {prefix + key: value for key, value in convert(model, part).items()}
    return converted


def _find_transformers_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the outermost Transformers models, with their unwrapped key prefixes."""
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return
    if isinstance(module, modeling.PreTrainedModel):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _find_transformers_models(child, unwrap_key(f"{prefix}{name}."))


def _revert_conversions(model: Any, state: State) -> State:
    from transformers.core_model_loading import revert_weight_conversion

    # Without the conversions that loading it happened to use, the result depends only on its class.
    model = copy.copy(model)
    model._weight_conversions = None
    return dict(revert_weight_conversion(model, state))


def _apply_conversions(model: Any, state: State) -> State:
    own_state = dict(model.state_dict())
    own_keys = {id(value): key for key, value in own_state.items()}
    # Most tensors are only renamed, which also holds for a model whose layers were replaced.
    renamed = {key: own_keys.get(id(value)) for key, value in _revert_conversions(model, own_state).items()}
    converted = {own_key: state[key] for key, own_key in renamed.items() if own_key and key in state}
    if None in renamed.values():  # others are split or concatenated
        loaded = type(model).from_pretrained(
            None, config=model.config, state_dict=state, ignore_mismatched_sizes=True
        )
        converted = loaded.state_dict() | converted
    return converted
