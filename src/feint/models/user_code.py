"""Models from `file.py:function`."""

import copy
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from feint.errors import InputError, wrap_input_errors
from feint.models.classifier import Classifier, as_classifier
from feint.models.state_keys import unwrap_network


def load_function(file: Path, function: str) -> Classifier:
    """Run `file`, and return the model that its `function` builds."""
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    file = file.resolve()
    spec = importlib.util.spec_from_file_location(f"feint_user_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.parent))  # it may import sibling modules, as a script can
    try:
        with wrap_input_errors(f"{file.name}:{function} failed"):
            spec.loader.exec_module(module)
            if not callable(build := getattr(module, function, None)):
                raise InputError(f"{file} has no function {function!r}.")
            built = build if isinstance(build, nn.Module) else build()
    finally:
        sys.path.remove(str(file.parent))
    if not callable(built):
        raise InputError(f"{file.name}:{function} returned {type(built).__name__}, not a torch.nn.Module.")
    model = copy.copy(as_classifier(built))
    model.name = f"{file.name}:{function}"
    model.architecture = {"file": str(file), "function": function, "structure": set(_list_structure(model))}
    return model


def is_unchanged(model: Classifier, architecture: dict[str, Any]) -> bool:
    """Whether `model` still has the layers and settings that its function gave it.

    The function is not run again: it may be slow, or return a module that the caller is using.
    """
    return bool(architecture["structure"] <= set(_list_structure(model)))


def _list_structure(model: Classifier) -> Iterator[str]:
    if callable(model.output):
        yield f"output {getattr(model.output, '__code__', type(model.output))}"
    yield f"hooks {len(model._forward_pre_hooks)} {len(model._forward_hooks)}"
    for path, module in unwrap_network(model.net).named_modules(remove_duplicate=False):
        if isinstance(module, LazyModuleMixin | torch.jit.ScriptModule):  # these change at their first call
            continue
        shapes = {name: value.shape for name, value in module.named_parameters(recurse=False)}
        hook_counts = len(module._forward_pre_hooks), len(module._forward_hooks), "forward" in vars(module)
        yield f"{path} {type(module)} {module.extra_repr()} {list(module._modules)} {shapes} {hook_counts}"
        for name, value in vars(module).items():
            is_setting = name != "training" and not name.startswith(("_", "feint_"))
            if is_setting and isinstance(value, bool | float | str):  # integers are often counters or caches
                yield f"{path}.{name} {value!r}"
