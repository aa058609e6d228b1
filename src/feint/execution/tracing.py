"""A trace of one forward pass: which operations produce the outputs, and what they allocate."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from feint.models.outputs import ActivationRecorder, get_function_name

# The result has the same values as the first argument.
_ALIASES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "detach", "dropout"}
_ALIASES |= {"to", "cpu", "float", "double", "type_as"}
# The result is the same kind of quantity as the arguments.
_COMBINATIONS = {"add", "radd", "iadd", "sub", "rsub", "mul", "rmul", "div", "truediv", "neg", "sum", "mean"}
_COMBINATIONS |= {"getitem", "select", "stack", "cat", "permute", "avg_pool2d", "adaptive_avg_pool2d"}


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode whose first use does not import TorchDynamo, which takes a second."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class _Node:
    origin: str
    parents: tuple["_Node", ...] = ()


class ForwardTrace(ActivationRecorder):
    """Follows the tensors that derive from `inputs`. TorchScript and NumPy code are invisible to it."""

    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self.activation_bytes: list[int] = []
        self.dtypes: set[torch.dtype] = set()
        self.uses_generator = self.uses_batch_statistics = False
        self._nodes = WeakIdKeyDictionary({inputs: _Node("input")})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        name, kwargs = get_function_name(func), kwargs or {}
        self.uses_generator |= kwargs.get("generator") is not None
        if name == "batch_norm" and kwargs.get("training"):  # NFNet and BiT standardize their weights with it
            self.uses_batch_statistics |= args[0] in self._nodes
        if not isinstance(result, Tensor | tuple | list) or isinstance(result, torch.Size):
            return result
        tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        parents = tuple(self._nodes[tensor] for tensor in tensors if tensor in self._nodes)
        if not parents:
            return result
        origins = {parent.origin for parent in parents}
        origin = origins.pop() if name in _COMBINATIONS and len(origins) == 1 else name
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor):
                self._nodes[tensor] = parents[0] if name in _ALIASES else _Node(origin, parents)
                self.dtypes.add(tensor.dtype)
                if tensor.ndim > 2 and not tensor._is_view():
                    self.activation_bytes.append(tensor.nbytes)
        return result

    def get_origin(self, tensor: Tensor) -> str | None:
        """Return the last operation behind `tensor` that is not arithmetic, pooling or reshaping."""
        node = self._nodes.get(tensor)
        return node.origin if node else None

    def depends_on(self, tensor: Tensor, ancestor: Tensor) -> bool:
        if tensor not in self._nodes or ancestor not in self._nodes:
            return False
        pending, visited = [self._nodes[tensor]], set()
        while pending:
            if (node := pending.pop()) not in visited:
                visited.add(node)
                pending += node.parents
        return self._nodes[ancestor] in visited
