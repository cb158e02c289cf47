"""Rewriting a traced graph's simple in-place ops, which is much faster than functionalizing."""

import operator

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, Node

from autodeploy.graph.nodes import arguments, calls, op_name, value

aten = torch.ops.aten


def undo_mutations(graph: Graph) -> bool:
    """Rewrite writes to a tensor, or a slice of one, that no other view can observe.

    Returns whether the graph is now functional. It is valid either way.
    """
    for node in list(graph.nodes):
        if isinstance(node.target, HigherOrderOperator):
            return False
        if (
            isinstance(node.target, OpOverload)
            and node.target._schema.is_mutable
            and not _undo(node)
        ):
            return False
    return True


def _undo(node: Node) -> bool:
    assert isinstance(node.target, OpOverload)
    packet = getattr(aten, op_name(node).removesuffix("_"), None)
    functional = getattr(packet, node.target._overloadname or "default", node.target)
    if functional is node.target or any(_is_wider(x, node) for x in node.all_input_nodes):
        return False
    written = node.all_input_nodes[0]
    if _is_unobserved(written, node, node):
        node.target = functional
        return True

    if not calls(written, aten.slice.Tensor) or _readers(node) or _readers(written) != [node]:
        return False
    base, *bounds = arguments(written).values()
    later = [user for user in base.users if user > node]
    if not _is_unobserved(base, written, node, *later):
        return False
    node.target = functional
    with node.graph.inserting_after(node):
        updated = node.graph.call_function(aten.slice_scatter.default, (base, node, *bounds))
    updated.meta = node.meta | {"val": value(base)}
    for user in later:
        user.replace_input_with(base, updated)
    return True


def _is_unobserved(tensor: Node, path: Node, write: Node, *rewired: Node) -> bool:
    """Whether nothing reads `tensor`'s memory after `write`, except through `path` or `rewired`."""
    others = [user for user in _readers(tensor) if user is not path and user not in rewired]
    if tensor.op != "call_function" or not all(_ends_before(user, write) for user in others):
        return False
    return not _aliases(tensor) or _is_unobserved(tensor.all_input_nodes[0], tensor, write)


def _ends_before(node: Node, write: Node) -> bool:
    views = _readers(node) if _aliases(node) else []
    return node < write and all(_ends_before(user, write) for user in views)


def _aliases(node: Node) -> bool:
    if calls(node, operator.getitem):
        return _aliases(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or op_name(node) in ("dropout", "type_as")


def _readers(node: Node) -> list[Node]:
    return [user for user in node.users if not op_name(user).startswith(("_assert", "sym_"))]


def _is_wider(source: Node, node: Node) -> bool:
    """Out of place, the op would return the wider dtype. `copy` and `scatter` never do."""
    dtype = value(node).dtype
    wider = torch.promote_types(getattr(value(source), "dtype", dtype), dtype) != dtype
    return wider and op_name(node) not in ("copy_", "scatter_")
