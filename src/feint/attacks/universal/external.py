"""Universal perturbations that another tool made."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.attacks.universal.result import UniversalResult
from feint.attacks.verification import is_within_eps
from feint.class_names import find_class_index
from feint.data.dataset import Data
from feint.data.model_classes import get_model_classes
from feint.errors import InputError, wrap_input_errors
from feint.io.pixels import as_tensor
from feint.io.tensor_files import read_tensors
from feint.limits import MAX_FILE_BYTES, check_bytes
from feint.metrics import History
from feint.models.classifier import Classifier
from feint.threat_models import ThreatModel

UNKNOWN_ORIGIN = (
    "The perturbation is from another tool, so these images may not be held out from its optimization."
)


def import_perturbation(
    source: Any, model: Classifier, data: Data, threat_model: ThreatModel, eps: float | None, target: Any
) -> UniversalResult:
    """Wrap an array, or the file of one, for `model`'s inputs in `data`."""
    delta = _arrange_axes(_read_array(source), data.pixels.shape[1:])[None]
    delta, eps = _convert_units(delta, threat_model, eps)
    classes = get_model_classes(model, data.get_sample())
    result = UniversalResult(
        model=model.name,
        classes=classes,
        settings={"eps": eps, "norm": threat_model.name},
        notes=[UNKNOWN_ORIGIN],
        seconds=0.0,
        delta=delta,
        targets=[None if target is None else find_class_index(target, classes)],
        history=History(torch.empty(0, 1), torch.empty(0, 1)),
        used_fingerprints=torch.empty(0, dtype=torch.long),
    )
    result.threat_model = threat_model
    return result


def _read_array(source: Any) -> Tensor:
    if isinstance(source, str | os.PathLike):
        source = _read_file(Path(source).expanduser())
    if not isinstance(source, Tensor | np.ndarray):
        kind = getattr(source, "kind", type(source).__name__)
        raise InputError(
            f"apply() takes the result of universal() or patch(), an array or its file; got kind={kind!r}."
        )
    with wrap_input_errors("Cannot read the perturbation as numbers"):
        values = as_tensor(source).cpu().float()
    if not values.isfinite().all() or not values.any():
        raise InputError("The perturbation must be finite, and not zero everywhere.")
    if values.min() >= 0 and values.max() > 0.5:
        raise InputError(
            f"The perturbation ranges from {values.min():.4g} to {values.max():.4g}, like an image. "
            "Pass the signed difference that is added to the pixels."
        )
    return values


def _read_file(path: Path) -> Any:
    if path.suffix.lower() not in (".npy", ".safetensors"):
        raise InputError(f"{path} must be a result directory, or a .npy or .safetensors file.")
    with wrap_input_errors(f"Cannot read {path}"):
        check_bytes(path, path.stat().st_size, MAX_FILE_BYTES, "Save one perturbation.")
        if path.suffix.lower() == ".npy":
            return np.array(np.load(path, mmap_mode="r", allow_pickle=False))
    if len(tensors := read_tensors(path)) != 1:
        raise InputError(f"{path} must hold one tensor; got {sorted(tensors)[:10]}. Pass one as an array.")
    return next(iter(tensors.values()))


def _arrange_axes(values: Tensor, shape: torch.Size) -> Tensor:
    """Accept channels first or last, and any axes of length one."""
    squeezed, channels_last = values.squeeze(), (*shape[1:], shape[0])
    if list(squeezed.shape) == [length for length in shape if length > 1]:
        return squeezed.reshape(shape)
    if list(squeezed.shape) == [length for length in channels_last if length > 1]:
        return squeezed.reshape(channels_last).permute(2, 0, 1).contiguous()
    raise InputError(f"The perturbation has shape {list(values.shape)}; the model's input has {list(shape)}.")


def _convert_units(delta: Tensor, threat_model: ThreatModel, eps: float | None) -> tuple[Tensor, float]:
    """Return `delta` for pixels in [0, 1], and its budget."""
    norm, peak = threat_model.compute_norm(delta), float(delta.abs().max())
    if eps is None:
        if peak >= 1:
            raise InputError(
                f"The perturbation reaches {peak:.4g}, but pixels are in [0, 1]. If it is in 0–255 units, "
                "pass its budget as eps (for example 10/255)."
            )
        return delta, float(norm)
    threat_model.check_eps(eps)
    tolerance = 1 + torch.finfo(torch.float16).eps  # it may have been stored in half precision
    for scale in (1, 255) if peak >= 1 else (1,):
        if is_within_eps(norm / scale, eps * tolerance):
            return threat_model.project_onto_ball(delta / scale, torch.tensor([eps])), float(eps)
    raise InputError(
        f"The perturbation has norm {float(norm):.4g}, above eps={eps:.4g}. If it is for normalized images, "
        "multiply it by the model's std."
    )
