"""What was audited: enough to tell later whether a model or a test set is the same."""

import hashlib
import json
import platform
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import torch

from feint.data.dataset import Data
from feint.io.lazy_array import iterate_blocks
from feint.io.pixels import to_float
from feint.jobs.fingerprint import get_tensor_bytes
from feint.models.classifier import Classifier

ATLAS_TECHNIQUES = {
    "AML.T0015": "Evade AI Model",
    "AML.T0043.000": "Craft Adversarial Data: White-Box Optimization",
    "AML.T0043.001": "Craft Adversarial Data: Black-Box Optimization",
}


@dataclass(frozen=True)
class Evidence:
    """The identity of an audit. The field names are stored keys.

    Attributes:
        date: When it ended, in ISO 8601 and UTC.
        weights_sha256: Of the names, types, shapes and values of the network's parameters and buffers. None
            for a function that has no tensors, such as an ONNX graph or an API.
        data_source: The argument of `load_data`, the type of a `Dataset`, or None for images in memory.
        data_split: The split that was read, if the source has splits.
        data_sha256: Of the counted images, as float32 at the model's input size, and their labels.
        preprocessing: The input shape, the resize and crop of files, and the normalization.
        threat_model: The norm, the budgets, the mask and the MITRE ATLAS techniques.
        environment: Python's version, the platform, and the versions of libraries that affect the figures.
    """

    date: str
    weights_sha256: str | None
    data_source: str | None
    data_split: str | None
    data_sha256: str
    preprocessing: dict[str, Any]
    threat_model: dict[str, Any]
    environment: dict[str, str]


def collect_evidence(
    classifier: Classifier, data: Data, data_sha256: str, threat_model: dict[str, Any], packages: list[str]
) -> Evidence:
    statistics = {name: getattr(classifier.find_normalization(), name, None) for name in ("mean", "std")}
    preprocessing: dict[str, Any] = {
        "input_shape": list(data.pixels.shape[1:]),
        "resize_and_crop": classifier.preprocessing and asdict(classifier.preprocessing),
        **{
            name: None if values is None else torch.as_tensor(values).flatten().tolist()
            for name, values in statistics.items()
        },
    }
    environment = {
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
    }
    return Evidence(
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        weights_sha256=hash_weights(classifier),
        data_source=data.origin.source,
        data_split=data.origin.split,
        data_sha256=data_sha256,
        preprocessing=json.loads(json.dumps(preprocessing)),  # with lists for tuples, as after loading
        threat_model=threat_model | {"mitre_atlas": list(ATLAS_TECHNIQUES)},
        environment=environment
        | {package: version(package) for package in ("feint", "torch", "pillow", *packages)},
    )


def hash_weights(classifier: Classifier) -> str | None:
    digest, is_empty = hashlib.sha256(), True
    for module in classifier.list_modules():
        tensors = (
            () if isinstance(module, Classifier) else (*module._parameters.items(), *module._buffers.items())
        )
        for name, tensor in tensors:
            if tensor is not None:
                digest.update(
                    f"{name} {tensor.dtype} {list(tensor.shape)}".encode() + get_tensor_bytes(tensor)
                )
                is_empty = False
    return None if is_empty else digest.hexdigest()


def hash_data(data: Data) -> str:
    digest = hashlib.sha256(str(list(data.pixels.shape)).encode())
    for block in iterate_blocks(data.pixels):
        digest.update(get_tensor_bytes(to_float(block)))
    digest.update(b"" if data.labels is None else get_tensor_bytes(data.labels))
    return digest.hexdigest()
