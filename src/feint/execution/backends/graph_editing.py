"""What the passes over a captured graph share."""

from typing import Any

import torch
from torch import fx

from feint.execution.backends.capture import is_mutating

aten = torch.ops.aten


def get_operator_name(node: Any) -> str:
    """Return one name for all overloads and the in-place form of an ATen operator, and otherwise ""."""
    target = getattr(node, "target", None)
    return str(target._opname).rstrip("_") if isinstance(target, torch._ops.OpOverload) else ""


def list_calls(graph: fx.Graph, name: str) -> list[fx.Node]:
    return [node for node in graph.nodes if get_operator_name(node) == name]


def get_arguments(node: fx.Node) -> dict[str, Any]:
    """Return an ATen call's arguments by name. The dispatcher omits those that have their default value."""
    parameters = node.target._schema.arguments  # type: ignore[union-attr]
    positional = {parameter.name: value for parameter, value in zip(parameters, node.args, strict=False)}
    return {parameter.name: parameter.default_value for parameter in parameters} | positional | node.kwargs


def get_sole_user(node: fx.Node, *names: str) -> fx.Node | None:
    """Return the only node that reads `node`, if it calls one of `names` or none are given."""
    user = next(iter(node.users)) if len(node.users) == 1 else None
    return user if not names or get_operator_name(user) in names else None


def replace_node(node: fx.Node, replacement: Any) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def is_unmodified(node: fx.Node) -> bool:
    """Whether no call modifies the value of `node` in place, directly or through a view."""

    def is_safe(user: fx.Node) -> bool:
        if is_mutating(user.target):
            return user.args[0] is not node and "out" not in user.kwargs
        is_view = getattr(user.target, "is_view", user.op == "call_function" and not get_operator_name(user))
        return not is_view or is_unmodified(user)

    return all(map(is_safe, node.users))
