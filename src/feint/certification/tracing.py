"""Tracing of a model into a `BoundGraph`, by intercepting every torch call on its input.

This covers hooks, shared layers and any form of `forward`. A call without an operator is refused, including
one that reads a value, so no control flow can depend on the image.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from feint.certification.calls import CALLS, UnsupportedCallError, build_scale, get_value_shape, require
from feint.certification.graph import Ball, BoundGraph, Node, UnsupportedModelError
from feint.certification.operators import BoundOperator, Dense, NonNegativeMap, Rearrange, Rounding
from feint.certification.signatures import Call, normalize_call
from feint.models.classifier import Classifier
from feint.rng import create_generator
from feint.threat_models import Linf

TF32_PRODUCT_ERROR = 2.0**-9
BFLOAT16_PRODUCT_ERROR = 2.0**-6

_METADATA_READS = {"size", "dim", "numel", "len", "shape", "ndim", "ndimension", "nelement", "stride"}
_METADATA_READS |= {"dtype", "is_floating_point", "requires_grad", "is_contiguous", "is_nested", "layout"}
_METADATA_READS |= {"device", "is_cuda", "is_cpu", "is_mps"}
_COPIES = {"to", "type", "type_as", "float", "double", "cpu", "contiguous", "clone", "detach", "positive"}
_RESHAPES = {"flatten", "view", "view_as", "reshape", "reshape_as", "squeeze", "unsqueeze", "unflatten"}
# These read only the shape, dtype or device of their second argument; the constructors, of their first.
_TAKE_TEMPLATE = {"to", "type_as", "view_as", "reshape_as"}
_CONSTRUCTORS = {"new_tensor", "new_zeros", "new_ones", "new_full"}
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
_OUTPUT_ACTIVATIONS = {"softmax", "log_softmax", "sigmoid"}
_ADVICE = "Bounds cover linear, convolution, BatchNorm, ReLU, pooling and residual layers; audit needs none."


def trace_graph(classifier: Classifier, images: Tensor) -> tuple[BoundGraph, Tensor]:
    """Return the graph with the current weights and without dropout, and the logits of `images`."""
    recorder, scores = _record_forward(classifier, images)
    return recorder.build_graph(scores)


def trace_checked_graph(classifier: Classifier, sample: Tensor) -> BoundGraph:
    """Return a graph with a rounding model, after comparing it with the model on new images."""
    weight = classifier.get_first_weight()
    if weight.dtype not in (torch.float32, torch.float64):
        raise UnsupportedModelError(f"{weight.dtype} is too imprecise to certify; use model.float().")
    images = torch.rand(7, *sample.shape[1:], generator=create_generator(0)).to(weight.device)
    first, second = images.split([3, 4])
    with torch.no_grad():
        graph = replace(trace_graph(classifier, first)[0], rounding=_get_rounding_model(weight))
        expected = trace_graph(classifier, second)[1].to(get_float64_device(weight.device))
        ball = Ball(second.to(expected.device), Linf(), 0).add_rounding_error()
        bounds = graph.propagate_intervals(ball)[-1]
        if ((bounds.center - expected).abs() > bounds.radius).any():
            raise UnsupportedModelError(
                "The trace does not reproduce the model's output, as with a compiled or random layer."
            )
        if expected.shape[1] == 2:
            _check_decision_threshold(classifier, torch.cat([sample.to(images), images]))
    return graph


def _check_decision_threshold(classifier: Classifier, images: Tensor) -> None:
    """Refuse a single output that could be a logit (threshold 0) or a probability (threshold 0.5)."""
    recorder, scores = _record_forward(classifier, images)
    is_known = classifier.output in ("logits", "probabilities") or id(scores) in recorder.activations
    if not is_known and scores.numel() == len(images) and ((scores >= 0) & (scores <= 1)).all():
        raise UnsupportedModelError(
            "The model returns one value in [0, 1] per image without a final sigmoid, which could be a logit "
            'or a probability. Pass Classifier(net, output="logits") or output="probabilities".'
        )


def _record_forward(classifier: Classifier, images: Tensor) -> tuple["_Recorder", Tensor]:
    recorder = _Recorder(classifier, images := images.clone())
    with recorder:
        return recorder, classifier(images)


def get_float64_device(device: torch.device) -> torch.device:
    """Return the device for bounds, which need float64. MPS lacks it."""
    return torch.device("cpu") if device.type == "mps" else device


def _get_rounding_model(weight: Tensor) -> Rounding:
    if not weight.is_cpu:
        return Rounding(TF32_PRODUCT_ERROR)
    backend: Any = torch.backends.mkldnn
    reduced_precisions = {backend.matmul.fp32_precision, backend.conv.fp32_precision} - {"none", "ieee"}
    return Rounding(BFLOAT16_PRODUCT_ERROR if reduced_precisions else 0.0)


@dataclass(frozen=True)
class _OutputActivation:
    """A softmax or sigmoid. It preserves the prediction, so the bounds end at its input."""

    output: Tensor  # referenced so that its id is not reused
    logits: Tensor
    value: int  # the index of `logits` among the graph's values
    layer: str


class _Recorder(TorchFunctionMode):
    def __init__(self, classifier: Classifier, images: Tensor) -> None:
        super().__init__()
        self.classifier, self.image_count = classifier, len(images)
        self.nodes: list[Node] = []
        # By id: the tensor, referenced so that its id is not reused; its value index; and its version.
        self.traced: dict[int, tuple[Tensor, int, int]] = {id(images): (images, 0, images._version)}
        self.activations: dict[int, _OutputActivation] = {}  # by the id of their output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = normalize_call(func, args, kwargs)
        traced = self._find_traced_operands(call)
        if not traced:
            return func(*args, **kwargs)
        for tensor in traced:
            if id(tensor) in self.activations and call.name not in _COPIES | _RESHAPES:
                _refuse_operation(f"{self.activations[id(tensor)].layer} before the last layer")
        try:
            return self._record_call(call, partial(func, *args, **kwargs), traced)
        except UnsupportedCallError as detail:
            _refuse_operation(f"{self._describe_layer(call.name)} {detail}".strip())

    def build_graph(self, scores: Tensor) -> tuple[BoundGraph, Tensor]:
        if activation := self.activations.get(id(scores)):
            scores, last = activation.logits, activation.value
        elif id(scores) in self.traced:
            last = self._get_value_index(scores)
        else:
            _refuse_operation("TorchScript or other compiled code")
        logits = scores.reshape(self.image_count, -1)
        if scores.ndim != 2 or last == 0:
            last = self._add_node(Rearrange(lambda x: x.reshape(len(x), -1)), last)
        if logits.shape[1] == 1:  # class 0 gets the decision threshold as a constant score
            if activation and self.classifier.output == "logits":
                _refuse_operation(f'{activation.layer} with output="logits"')
            threshold = 0.5 if self.classifier.output == "probabilities" and not activation else 0.0
            last = self._add_node(Dense(torch.tensor([[0.0], [1.0]]), torch.tensor([threshold, 0.0])), last)
            logits = torch.cat([torch.full_like(logits, threshold), logits], 1)
        return BoundGraph(_prune_nodes(last, self.nodes), None), logits

    def _find_traced_operands(self, call: Call) -> list[Tensor]:
        """Return the tensors that depend on the image and whose values `call` reads."""
        if call.name in _METADATA_READS or (call.name == "type" and call.get_argument(1, "dtype") is None):
            return []
        operands = [*call.args, call.kwargs]
        if call.name in _TAKE_TEMPLATE:
            operands = operands[:1]
        elif call.name in _CONSTRUCTORS:
            operands = operands[1:]
        return [leaf for leaf in tree_leaves(operands) if self._is_traced(leaf)]

    def _is_traced(self, operand: Any) -> bool:
        return id(operand) in self.traced or id(operand) in self.activations

    def _record_call(self, call: Call, execute: Callable[[], Tensor], traced: list[Tensor]) -> Tensor:
        x, input_shape = traced[0], traced[0].shape
        if activation := self.activations.get(id(x)):
            result = self._execute_checked(call, execute, x)
            self.activations[id(result)] = replace(activation, output=result)
            return result
        if call.name in ("add", "sub", "rsub"):
            value = self._add_linear_combination(call)
        else:
            if call.name == "mul" and len(call.args) == 2 and call.args[1] is x:
                call = replace(call, args=call.args[::-1])
            require(len(traced) == 1 and call.args and call.args[0] is x, "")
            value = self._get_value_index(x)
            if call.name in _DROPOUTS:
                is_active = call.get_argument(2, "training", True) and call.get_argument(1, "p") != 0
                require(self.classifier.training or not is_active, "that stays on in eval mode")
                return x
            if call.name in _OUTPUT_ACTIVATIONS:
                return self._record_activation(call, execute, x)
            if call.name not in _COPIES | _RESHAPES:
                value = self._add_node(self._build_operator(call), value)
        result = self._execute_checked(call, execute, x)
        if call.name in _RESHAPES and result.shape != input_shape:
            shape = get_value_shape(result)
            value = self._add_node(Rearrange(lambda values: values.reshape(len(values), *shape)), value)
        require(not result.is_inference(), "in inference mode")
        self.traced[id(result)] = result, value, result._version
        return result

    def _execute_checked(self, call: Call, execute: Callable[[], Tensor], x: Tensor) -> Tensor:
        result = execute()
        require(result.shape[:1] == (self.image_count,), "that changes the batch axis")
        dtypes = (x.dtype,) if call.name in _RESHAPES else (torch.float32, torch.float64)
        require(result.dtype in dtypes, f"that gives {result.dtype}")
        return result

    def _record_activation(self, call: Call, execute: Callable[[], Tensor], x: Tensor) -> Tensor:
        score_count = x.shape[1:].numel()
        if call.name == "sigmoid":
            # Sigmoids of different large logits all round to 1, so the logits' order proves nothing.
            require(score_count == 1, "of several values per image")
        else:
            dim = call.get_argument(1, "dim")
            if dim is None:  # torch's implicit choice
                dim = 0 if x.ndim in (1, 3) else 1
            require(dim % x.ndim != 0 and x.shape[dim] == score_count > 1, "that is not over all classes")
        logits, value = x.clone(), self._get_value_index(x)  # before an in-place activation
        result = self._execute_checked(call, execute, x)
        layer = self._describe_layer(call.name)
        self.activations[id(result)] = _OutputActivation(result, logits, value, layer)
        return result

    def _add_linear_combination(self, call: Call) -> int:
        """Add the nodes of `add`, `sub` or `rsub`. Either operand may be a constant."""
        require(len(call.args) == 2 and call.kwargs.keys() <= {"alpha"}, "with these arguments")
        alpha = call.kwargs.get("alpha", 1)
        require(not self._is_traced(alpha), "with these arguments")
        factors = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[call.name]
        terms = sorted(zip(call.args, factors, strict=True), key=lambda term: not self._is_traced(term[0]))
        (x, factor), (other, other_factor) = terms
        if not self._is_traced(other):
            shift = torch.as_tensor(other, dtype=x.dtype) * other_factor
            return self._add_node(build_scale(x, factor, shift), self._get_value_index(x))
        require(x.shape == other.shape, "of branches that differ in shape")
        values = [self._get_value_index(branch) for branch, _ in terms]
        for index, (branch, scale) in enumerate(terms):
            if scale != 1:
                values[index] = self._add_node(build_scale(branch, scale), values[index])
        return self._add_node(NonNegativeMap(torch.positive), *values)  # the node sums; this adds rounding

    def _build_operator(self, call: Call) -> BoundOperator:
        require(call.name in CALLS, "")
        if call.name == "batch_norm":
            is_frozen = not call.get_argument(5, "training", False)
            require(self.classifier.training or is_frozen, "with the statistics of each batch")
        try:
            return CALLS[call.name](*call.args, **call.kwargs)
        except TypeError:
            raise UnsupportedCallError("with these arguments") from None

    def _add_node(self, operator: BoundOperator, *inputs: int) -> int:
        self.nodes.append(Node(operator, inputs))
        return len(self.nodes)

    def _get_value_index(self, tensor: Tensor) -> int:
        _, value, version = self.traced[id(tensor)]
        if tensor._version != version:
            _refuse_operation("a tensor that was changed in place through another view of it")
        return value

    def _describe_layer(self, call: str) -> str:
        """Name `call` and the innermost running layer of the model."""
        names = {id(module): name for name, module in self.classifier.net.named_modules()}
        frame = inspect.currentframe()
        while frame and id(frame.f_locals.get("self")) not in names:
            frame = frame.f_back
        layer: nn.Module = frame.f_locals["self"] if frame else self.classifier.net
        location = f"layer {names[id(layer)]}" if names[id(layer)] else "the model's forward"
        return f"{type(layer).__name__} ({location}), for {call}"


def _prune_nodes(last: int, nodes: list[Node]) -> list[Node]:
    """Remove the nodes that value `last` does not depend on, such as a second head."""
    needed = {last}
    for value in range(last, 0, -1):
        if value in needed:
            needed.update(nodes[value - 1].inputs)
    new_indices = {value: index for index, value in enumerate(sorted(needed))}
    kept = (nodes[value - 1] for value in new_indices if value)
    return [Node(node.operator, tuple(new_indices[index] for index in node.inputs)) for node in kept]


def _refuse_operation(operation: str) -> NoReturn:
    raise UnsupportedModelError(f"There are no bounds through {operation}.", _ADVICE)
