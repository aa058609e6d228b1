"""Passes that remove work from a captured graph, on every device."""

from typing import Any

import torch
from torch import fx

from feint.execution.backends.capture import CapturedGraph, check_guard, is_constant, is_mutating
from feint.execution.backends.graph_editing import (
    aten,
    get_arguments,
    get_operator_name,
    get_sole_user,
    is_unmodified,
    list_calls,
    replace_node,
)

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout")
_SAVE_THEIR_INPUT = ("hardswish", "hardsigmoid", "silu", "mish", "gelu")  # so their in-place forms copy it
_TOKENWISE = ("linear", "layer_norm", "rms_norm", "gelu", "silu", "relu", "add", "mul")


def simplify_graph(captured: CapturedGraph) -> None:
    """Remove the calls that do nothing in eval mode, since they separate calls that could be fused."""
    for node in captured.graph.nodes:
        name = get_operator_name(node)
        if name == "alias" or (name in _DROPOUTS and not get_arguments(node)["train"]):
            replace_node(node, node.args[0])
        elif node.target is aten.view.default and is_unmodified(node):  # a write to a copy would be lost
            node.target = aten.reshape.default  # a channels-last tensor cannot be viewed as flat
        elif name in _SAVE_THEIR_INPUT and is_mutating(node.target) and _is_private_output(node.args[0]):
            node.target = getattr(aten, name).default


def select_tokens_early(captured: CapturedGraph) -> None:
    """A transformer's head reads only the class token, so the last block need not compute the others."""
    graph = captured.graph
    pending = list_calls(graph, "select")
    while pending:
        selection = pending.pop()
        source, dimension, index = selection.args
        assert isinstance(source, fx.Node)
        if dimension != 1 or not _is_tokenwise(captured, source):
            continue
        with graph.inserting_before(source):
            for operand in (operand for operand in source.all_input_nodes if not is_constant(operand)):
                pending.append(graph.call_function(aten.select.int, (operand, 1, index)))
                source.replace_input_with(operand, pending[-1])
        source.meta["shape"] = source.meta["shape"][::2]
        replace_node(selection, source)
        pending = _merge_selections(pending)


def remove_dead_code(graph: fx.Graph) -> None:
    graph.eliminate_dead_code(
        lambda node: (
            node.op in ("placeholder", "output") or node.target is check_guard or is_mutating(node.target)
        )
    )


def _is_private_output(node: Any) -> bool:
    return get_operator_name(node) in ("conv2d", "batch_norm", "linear") and bool(get_sole_user(node))


def _is_tokenwise(captured: CapturedGraph, node: fx.Node) -> bool:
    """Whether `node` maps `[N, tokens, channels]` tensors token by token, and has one reader."""
    if get_operator_name(node) not in _TOKENWISE or is_mutating(node.target) or not get_sole_user(node):
        return False
    shape, arguments = node.meta["shape"], get_arguments(node)
    if len(shape) != 3 or len(arguments.get("normalized_shape", [0])) != 1:
        return False
    return all(
        operand is arguments.get("weight") or torch.as_tensor(captured.get_values(operand)).ndim <= 1
        if is_constant(operand)
        else operand.meta.get("shape", ())[:-1] == shape[:-1] and is_unmodified(operand)
        for operand in node.all_input_nodes
    )


def _merge_selections(selections: list[fx.Node]) -> list[fx.Node]:
    """Keep the earliest of equal selections: a residual connection has two."""
    earliest: dict[object, fx.Node] = {}
    for selection in sorted(selections):
        if earliest.setdefault(selection.args, selection) is not selection:
            replace_node(selection, earliest[selection.args])
    return list(earliest.values())
