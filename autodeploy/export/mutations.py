"""Removing the in-place ops of a traced graph."""

import operator

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.export import ExportedProgram
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from autodeploy.graph.nodes import arguments, calls, op_name, tensors, value

aten = torch.ops.aten


def make_functional(program: ExportedProgram) -> ExportedProgram:
    """Rewrite writes to a tensor, or a slice of one, that no other view can observe.

    Anything harder goes to torch's functionalization, which takes longer than exporting.
    """
    graph = program.graph
    nested = any(isinstance(node.target, HigherOrderOperator) for node in graph.nodes)
    writes = [
        n for n in graph.nodes if isinstance(n.target, OpOverload) and n.target._schema.is_mutable
    ]
    views = {node for node in graph.nodes if _shares_memory(node)} if writes else set()
    if not nested and all(_Write(node, views).undo() for node in writes):
        return program
    # Functionalization trusts schemas, so views that theirs do not declare are decomposed.
    table = torch.export.default_decompositions()
    hidden = {n.target for n in views if not getattr(n.target, "is_view", True)}
    return program.run_decompositions({op: table[op] for op in hidden if op in table})


class _Write:
    def __init__(self, node: Node, views: set[Node]) -> None:
        """`views` holds the nodes whose result is part of their first input."""
        self._node, self._views = node, views

    def undo(self) -> bool:
        node, written = self._node, self._node.all_input_nodes[0]
        packet = getattr(aten, op_name(node).removesuffix("_"), None)
        functional = getattr(packet, getattr(node.target, "_overloadname", ""), node.target)
        if functional is node.target or any(_is_wider(x, node) for x in node.all_input_nodes):
            return False
        if not (self._is_unobserved(written, node) or self._scatter_into_base(written)):
            return False
        node.target = functional
        self._views.discard(node)
        return True

    def _scatter_into_base(self, written: Node) -> bool:
        """Give later readers of a sliced tensor a copy of it with the slice replaced."""
        node = self._node
        if not calls(written, aten.slice.Tensor) or _readers(node) or _readers(written) != [node]:
            return False
        base, *bounds = arguments(written).values()
        later = [user for user in base.users if user > node]
        if not self._is_unobserved(base, written, *later):
            return False
        with node.graph.inserting_after(node):
            updated = node.graph.call_function(aten.slice_scatter.default, (base, node, *bounds))
        updated.meta = node.meta | {"val": value(base)}
        for user in later:
            user.replace_input_with(base, updated)
        return True

    def _is_unobserved(self, tensor: Node, *exempt: Node) -> bool:
        """Whether nothing but `exempt` reads `tensor`'s memory after the write."""
        others = [user for user in _readers(tensor) if user not in exempt]
        if tensor.op != "call_function" or not all(map(self._ends_earlier, others)):
            return False
        if tensor not in self._views:
            return True
        base = tensor.all_input_nodes[0]
        return self._is_unobserved(base, tensor, *(u for u in base.users if _disjoint(u, tensor)))

    def _ends_earlier(self, reader: Node) -> bool:
        further = _readers(reader) if reader in self._views else []
        return reader < self._node and all(map(self._ends_earlier, further))


def _shares_memory(node: Node) -> bool:
    """Schemas miss some views, such as an `einsum` that only permutes. Fake tensors do not."""

    def storages(n: Node) -> set[StorageWeakRef]:
        return {StorageWeakRef(x.untyped_storage()) for x in tensors(n.meta.get("val"))}

    if calls(node, operator.getitem):  # one of several results is its own, unless they are views
        return _shares_memory(node.all_input_nodes[0])
    return any(storages(source) & storages(node) for source in node.all_input_nodes[:1])


def _disjoint(a: Node, b: Node) -> bool:
    """Whether two views of one tensor are different entries of it, such as `x[0]` and `x[1]`."""
    if not calls(a, aten.select.int) or not calls(b, aten.select.int):
        return False
    (base, dim, first), (_, other_dim, second) = arguments(a).values(), arguments(b).values()
    size, stride = value(base).shape[dim], value(base).stride(dim)
    expanded = isinstance(stride, int) and stride == 0
    return dim == other_dim and not expanded and first % size != second % size


def _readers(node: Node) -> list[Node]:
    return [user for user in node.users if not op_name(user).startswith(("_assert", "sym_"))]


def _is_wider(source: Node, node: Node) -> bool:
    """Out of place, the op would return the wider dtype. `copy` and `scatter` never do."""
    dtype = value(node).dtype
    wider = torch.promote_types(getattr(value(source), "dtype", dtype), dtype) != dtype
    return wider and op_name(node) not in ("copy_", "scatter_")
