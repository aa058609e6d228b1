"""Capture of a network as a graph of ATen operators, for any batch size.

The operators are recorded in the dispatcher, as by `make_fx`, so it does not matter which Python code calls
them. `make_fx` needs a trace per batch size, and `torch.export` takes seconds, which is longer than many
attacks. Here two recordings with different batch sizes show which integer arguments depend on it.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from feint.execution.tracing import EagerDispatchMode
from feint.models.outputs import get_function_name, select_scores

aten = torch.ops.aten

BATCH_SIZE = 2  # of the first recording. The second has one more image; sizes of 1 take special branches
_HOST_READS = {"numpy", "array", "tolist", "item", "dlpack"}
_SKIPPED_OPERATORS = {aten.conv2d.default, aten.linear.default}  # most of the time of a pass


class CaptureError(Exception):
    """The network does something that a graph would not reproduce."""


class GuardError(Exception):
    """An input takes another branch of the network's code than the recorded one."""


@dataclass(eq=False)
class Constant:
    """A value that depends on neither the input nor its batch size: a weight, or a function of weights."""

    compute: Callable[[], Any]
    value: Any = None


class CapturedGraph:
    """A graph from inputs to scores. Nodes have the `"shape"` and `"dtype"` of their recording in `meta`.

    Attributes:
        constants: By the target of their `get_attr` nodes, each after those that it is computed from.
    """

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.constants: dict[str, Constant] = {}

    def add_constant(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """Return a node for `function` of constant arguments, which is computed now."""
        constant = Constant(lambda: function(*self.get_values(args), **self.get_values(kwargs)))
        constant.value = constant.compute()
        self.constants[name := f"constant_{len(self.constants)}"] = constant
        return self.graph.create_node("get_attr", name, name=name)

    def get_values(self, arguments: Any) -> Any:
        """Replace the constant nodes in `arguments` with their values."""
        return fx.map_arg(arguments, lambda node: self.constants[str(node.target)].value)

    def refresh_constants(self) -> None:
        for constant in self.constants.values():
            constant.value = constant.compute()


def is_constant(arguments: Any) -> bool:
    nodes: list[fx.Node] = []
    fx.map_arg(arguments, nodes.append)
    return all(node.op == "get_attr" for node in nodes)


def capture_graph(
    network: Callable[[Tensor], Any], inputs: Tensor, max_batch_size: int | None
) -> CapturedGraph:
    """Record `network`, which must be deterministic, on batches of rows of `inputs`.

    With a `max_batch_size` of 1, the graph is for single images.

    Raises:
        CaptureError: It has state, or its operators depend on the batch size or on numbers read from tensors.
    """
    sizes = (1, 1) if max_batch_size == 1 else (BATCH_SIZE, BATCH_SIZE + 1)
    first, second = (_record_calls(network, inputs, size) for size in sizes)
    if [call.function for call in first] != [call.function for call in second]:
        raise CaptureError("its operators depend on the batch size")
    builder = _GraphBuilder()
    for calls in zip(first, second, strict=True):
        builder.add_call(*calls)
    builder.graph.output(builder.nodes[-1])
    return builder.captured


def check_guard(actual: Any, expected: Any) -> None:
    if actual != expected:
        raise GuardError("it branches on the values of its input")


@dataclass(frozen=True)
class _Reference:
    index: int  # 0 for the input, and then one per call


class _Call(NamedTuple):
    function: Any
    args: Any
    kwargs: Any
    meta: dict[str, Any]


def _record_calls(network: Callable[[Tensor], Any], inputs: Tensor, batch_size: int) -> list[_Call]:
    """Return the calls, of which the last gives the scores."""
    batch = torch.cat([inputs[[index % len(inputs)]] for index in range(batch_size)]).detach()
    recorder = _Recorder(batch)
    # Below autograd, `linear`, `batch_norm` and `reshape` arrive whole, and not as their decompositions.
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd(), _HostReadDetector(recorder), recorder:
        aten.alias.default(select_scores(network(batch)))
    return recorder.calls


class _Recorder(EagerDispatchMode):
    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.input_dependent = {id(inputs)}
        self._references = {id(inputs): _Reference(0)}
        self._tensors = [inputs]  # which keeps their ids unique
        self._weight_storages: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operands = kwargs or {}, list[Tensor]()

        def get_reference(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            operands.append(value)
            if id(value) not in self._references and func is not aten.lift_fresh.default:
                self._weight_storages.add(_get_storage_id(value))
            return self._references.get(id(value), value)

        references = fx.node.map_aggregate((args, kwargs), get_reference)
        is_dependent = any(id(operand) in self.input_dependent for operand in operands)
        if func._schema.is_mutable and _get_storage_id(operands[0]) in self._weight_storages:
            raise CaptureError("it modifies its own tensors")
        if is_dependent and self._has_dynamic_shape(func, operands):
            raise CaptureError("its shapes depend on the values of its input")
        if func in _SKIPPED_OPERATORS and id(args[0]) in self.input_dependent and args[0].ndim > 1:
            empty = func(args[0][:0], *args[1:], **kwargs)
            result = empty.new_zeros(len(args[0]), *empty.shape[1:])
        else:
            result = func(*args, **kwargs)
        self._add_call(func, *references, result, is_dependent)
        return result

    def _has_dynamic_shape(self, func: Any, operands: list[Tensor]) -> bool:
        if func is aten.index.Tensor:
            return any(id(one) in self.input_dependent and one.dtype == torch.bool for one in operands[1:])
        return torch.Tag.dynamic_output_shape in func.tags

    def _add_call(self, function: Any, args: Any, kwargs: Any, result: Any, is_dependent: bool) -> None:
        meta = {"shape": result.shape, "dtype": result.dtype} if isinstance(result, Tensor) else {}
        self.calls.append(_Call(function, args, kwargs, meta))
        reference = _Reference(len(self.calls))
        if isinstance(result, Tensor):
            self._references[id(result)] = reference
            self._tensors.append(result)
            if is_dependent:
                self.input_dependent.add(id(result))
        elif isinstance(result, tuple | list):
            for index, item in enumerate(result):
                self._add_call(operator.getitem, (reference, index), {}, item, is_dependent)
        elif result is not None:
            self.calls.append(_Call(check_guard, (reference, result), {}, {}))


class _HostReadDetector(TorchFunctionMode):
    """Sees reads that bypass the dispatcher. It also turns off `nn.MultiheadAttention`'s inference kernel."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and id(args[0]) in self.recorder.input_dependent and get_function_name(func) in _HOST_READS:
            raise CaptureError("it reads numbers from its activations")
        return func(*args, **(kwargs or {}))


class _GraphBuilder:
    """Merges the calls of two recordings, and folds the constant ones."""

    def __init__(self) -> None:
        self.captured = CapturedGraph()
        self.graph = self.captured.graph
        self.nodes = [self.graph.placeholder("inputs")]
        self._batch_size = self.graph.call_method("size", (self.nodes[0], 0))

    def add_call(self, first: _Call, second: _Call) -> None:
        args = self._merge_arguments(first.args, second.args)
        kwargs = {
            key: self._merge_arguments(value, second.kwargs[key]) for key, value in first.kwargs.items()
        }
        if is_constant((args, kwargs)):
            node = self.captured.add_constant(first.function, *args, **kwargs)
        elif is_mutating(first.function) and is_constant(kwargs.get("out", args[0])):
            raise CaptureError("it writes activations into a constant")
        else:
            name = f"value_{len(self.nodes)}"
            node = self.graph.create_node("call_function", first.function, tuple(args), kwargs, name)
        node.meta |= first.meta
        self.nodes.append(node)

    def _merge_arguments(self, first: Any, second: Any) -> Any:
        if isinstance(first, list | tuple):
            return [self._merge_arguments(*pair) for pair in zip(first, second, strict=True)]
        if isinstance(first, Tensor):
            if first is second or torch.equal(first, second):
                return self.captured.add_constant(functools.partial(Tensor.detach, first))
        elif first == second:
            return self.nodes[first.index] if isinstance(first, _Reference) else first
        elif type(first) is int:
            slope = second - first
            product = self.graph.call_function(operator.mul, (self._batch_size, slope))
            return self.graph.call_function(operator.add, (product, first - slope * BATCH_SIZE))
        raise CaptureError("its constants depend on the batch")


def is_mutating(function: Any) -> bool:
    return isinstance(function, torch._ops.OpOverload) and function._schema.is_mutable


def _get_storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
