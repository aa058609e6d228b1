"""Adapters for models that are not modules: a Python function, or an ONNX file."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.errors import InputError, wrap_input_errors
from feint.models.preprocessing import Preprocessing

_ONNX_DTYPES = {"float": np.float32, "float16": np.float16, "double": np.float64, "uint8": np.uint8}


class CallableAdapter(nn.Module):
    """A function from a batch of pixels to labels or scores, as a module.

    With `returns_scores`, one whole number per image is a saturated score and not a label.
    """

    def __init__(self, function: Callable[[Tensor], Any], *, returns_scores: bool = False) -> None:
        super().__init__()
        self.function, self.returns_scores = function, returns_scores
        # A list is not registered: copying or moving these modules would not affect the function.
        self.referenced_modules = _find_referenced_modules(function)

    def forward(self, images: Tensor) -> Any:
        output = self.function(images)
        if isinstance(output, list | np.ndarray) and not isinstance(output[0], Tensor):
            array = np.array(output)
            output = array.tolist() if array.dtype.kind in "OU" else torch.from_numpy(array)
        if not isinstance(output, Tensor):
            return output
        could_be_labels = output.numel() == len(images) and not self.returns_scores
        return output.long() if could_be_labels and torch.equal(output, output.round()) else output


def _find_referenced_modules(function: Any) -> list[nn.Module]:
    """Return the modules that a function names, so that jobs can put them in eval mode and restore them."""
    if isinstance(function, functools.partial):
        values = [*function.args, *function.keywords.values(), function.func]
        values += _find_referenced_modules(function.func)
    elif inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        values = [*variables.nonlocals.values(), *variables.globals.values(), *(function.__defaults__ or ())]
    else:
        owner = getattr(function, "__self__", function)
        values = [owner, *getattr(owner, "__dict__", {}).values()]
    return [value for value in values if isinstance(value, nn.Module)]


class OnnxFunction:
    """An ONNX graph that takes pixels in [0, 1], or `uint8`, with the channels first or last."""

    def __init__(self, file: Path) -> None:
        with wrap_input_errors("ONNX files need ONNX Runtime", "Run: pip install onnxruntime"):
            import onnxruntime
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores
        with wrap_input_errors(f"Cannot load {file}"):
            self.session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        inputs = self.session.get_inputs()
        shape, dtype = inputs[0].shape, inputs[0].type.removeprefix("tensor(").removesuffix(")")
        if len(inputs) != 1 or len(shape) != 4 or dtype not in _ONNX_DTYPES:
            actual = ", ".join(f"{node.type} {node.shape}" for node in inputs)
            raise InputError(f"{file} must take one batch of images, but takes {actual}.")
        self.input_name, self.dtype = inputs[0].name, _ONNX_DTYPES[dtype]
        self.batch_size, *sizes = (dim if isinstance(dim, int) and dim > 0 else None for dim in shape)
        self.channels_last = sizes[2] in (1, 3) and sizes[0] not in (1, 3)
        channels, height, width = (sizes[2], *sizes[:2]) if self.channels_last else sizes
        size = (height, width) if height and width else None
        self.preprocessing = Preprocessing(size, fit="cover", channels=channels or 3)
        outputs = self.session.get_outputs()  # some converters put the label first and the scores second
        output = next((node for node in outputs if node.type.startswith("tensor(float")), outputs[0])
        self.output_name = output.name

    def __call__(self, images: Tensor) -> np.ndarray:
        images = (images * 255).round() if self.dtype is np.uint8 else images
        images = images.permute(0, 2, 3, 1) if self.channels_last else images
        outputs = []
        for batch in images.split(self.batch_size or len(images)):
            padded = batch[torch.arange(self.batch_size) % len(batch)] if self.batch_size else batch
            inputs = {self.input_name: np.ascontiguousarray(padded.numpy(), self.dtype)}
            outputs.append(self.session.run([self.output_name], inputs)[0][: len(batch)])
        return np.concatenate(outputs)

    def __deepcopy__(self, memo: object) -> "OnnxFunction":
        return self
