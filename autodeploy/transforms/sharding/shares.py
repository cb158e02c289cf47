"""For each op: which part of its inputs gives a part of its result."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from autodeploy import custom_ops as ops
from autodeploy.graph.nodes import arguments, is_pointwise, op_name, static_shape, value
from autodeploy.transforms import Decline

aten = torch.ops.aten


class Share(NamedTuple):
    """The entries of one axis that each rank holds. Several ranks may hold the same one."""

    axis: int
    held: np.ndarray  # bool [ranks, size of the axis]

    @staticmethod
    def even(axis: int, size: int, ranks: int, what: str) -> "Share":
        if size % ranks:
            raise Decline(f"{size} {what} do not divide among {ranks} ranks")
        return Share(axis, np.eye(ranks, dtype=bool).repeat(size // ranks, 1))

    @property
    def size(self) -> int:
        """Of the axis on each rank."""
        return int(self.held[0].sum())

    def along(self, axis: int) -> "Share":
        return Share(axis, self.held)

    def runs(self, rank: int) -> list[list[int]]:
        """The start and stop of each run of entries."""
        borders = np.diff(self.held[rank], prepend=False, append=False)
        return np.flatnonzero(borders).reshape(-1, 2).tolist()

    def grouped(self, groups: int, what: str) -> "Share":
        """The groups that these entries belong to, as query heads belong to KV heads."""
        members = self.held.reshape(len(self.held), groups, -1).sum(2)
        if len(np.unique(members[members > 0])) > 1:
            raise Decline(f"{groups} {what} do not divide among {len(self.held)} ranks")
        return Share(self.axis, members > 0)


# The inputs that are needed only in part. The others are needed whole.
Needs = list[tuple[Any, Share]]
Rule = Callable[[Node, Share], Needs]


def needs(node: Node, share: Share) -> dict[Node, Share]:
    rule = RULES.get(node.target) or (_elementwise if is_pointwise(node) else _whole)
    found: dict[Node, Share] = {}
    for source, part in rule(node, share):
        if isinstance(source, Node):
            other = found.setdefault(source, part)
            if other.axis != part.axis or not np.array_equal(other.held, part.held):
                _whole(node, share)
    return found


def op_axis(node: Node) -> int:
    """The axis that a slice, a concatenation or a repetition works along."""
    return arguments(node)["dim"] % value(node).ndim


def _whole(node: Node, share: Share) -> Needs:
    raise Decline(f"`{op_name(node)}` needs all of its columns on one rank")


def _broadcast(node: Node, share: Share, *sources: Any) -> Needs:
    """Inputs whose last axes line up with the result's."""
    found = []
    for source in sources:
        if isinstance(source, Node) and isinstance(tensor := value(source), torch.Tensor):
            axis = share.axis - value(node).ndim + tensor.ndim
            if axis >= 0 and static_shape(tensor)[axis] == share.held.shape[1]:
                found.append((source, share.along(axis)))
    return found


def _elementwise(node: Node, share: Share) -> Needs:
    return _broadcast(node, share, *node.all_input_nodes)


def _apart_from(node: Node, share: Share, *axes: int) -> Needs:
    """For an op that mixes only the entries of `axes`."""
    mixes = share.axis in [axis % value(node).ndim for axis in axes]
    return _whole(node, share) if mixes else _elementwise(node, share)


def _reduction(node: Node, share: Share) -> Needs:
    args = arguments(node)
    keeps_axes = args["keepdim"] and args["dim"]
    return _apart_from(node, share, *args["dim"]) if keeps_axes else _whole(node, share)


def _layer_norm(node: Node, share: Share) -> Needs:
    return _apart_from(node, share, *range(-len(arguments(node)["normalized_shape"]), 0))


def _rope(node: Node, share: Share) -> Needs:
    return [(node.args[0], share)] if share.axis == 2 else _whole(node, share)


def _reshape(node: Node, share: Share) -> Needs:
    source, ranks = node.all_input_nodes[0], len(share.held)
    before, after = static_shape(value(source)), static_shape(value(node))
    if _around_tokens(before) != _around_tokens(after):
        return _whole(node, share)
    spread = [size if axis == share.axis else 1 for axis, size in enumerate(after)]
    held = np.broadcast_to(share.held.reshape(ranks, *spread), (ranks, *map(abs, after)))
    held = held.reshape(ranks, *map(abs, before))
    axes = [axis for axis in range(len(before)) if np.diff(held, axis=axis + 1).any()]
    if axes[1:]:
        raise Decline(f"{before[axes[0]]} heads do not divide among {ranks} ranks")
    if before[axis := axes[0] if axes else len(before) - 1] == -1:
        return _whole(node, share)
    return [(source, Share(axis, held.any(tuple(a + 1 for a in range(len(before)) if a != axis))))]


def _around_tokens(shape: list[int]) -> tuple[int, int]:
    return math.prod(shape[: shape.index(-1)]) if -1 in shape else 1, math.prod(shape)


def _slice(node: Node, share: Share) -> Needs:
    args = arguments(node)
    if op_axis(node) != share.axis:
        return [(args["self"], share)]
    held = np.zeros((len(share.held), value(args["self"]).shape[share.axis]), bool)
    held[:, args["start"] : args["end"] : args["step"]] = share.held
    return [(args["self"], Share(share.axis, held))]


def _cat(node: Node, share: Share) -> Needs:
    sources = arguments(node)["tensors"]
    if op_axis(node) != share.axis:
        return [(source, share) for source in sources]
    borders = np.cumsum([value(source).shape[share.axis] for source in sources])
    pieces = np.split(share.held, borders[:-1], 1)
    return [(source, Share(share.axis, held)) for source, held in zip(sources, pieces, strict=True)]


def _stack(node: Node, share: Share) -> Needs:
    if op_axis(node) == share.axis:
        return _whole(node, share)
    part = share.along(share.axis - (op_axis(node) < share.axis))
    return [(source, part) for source in node.all_input_nodes]


def _select(node: Node, share: Share) -> Needs:
    source = node.all_input_nodes[0]
    dropped = arguments(node)["dim"] % value(source).ndim
    return [(source, share.along(share.axis + (dropped <= share.axis)))]


def _transpose(node: Node, share: Share) -> Needs:
    first, second = (arguments(node)[name] % value(node).ndim for name in ("dim0", "dim1"))
    axis = {first: second, second: first}.get(share.axis, share.axis)
    return [(node.args[0], share.along(axis))]


def _repeat(node: Node, share: Share) -> Needs:
    source = node.all_input_nodes[0]
    if op_axis(node) != share.axis:
        return [(source, share)]
    return [(source, share.grouped(value(source).shape[share.axis], "key heads"))]


def _linear(node: Node, share: Share) -> Needs:
    args = arguments(node)
    if share.axis != value(node).ndim - 1:
        return _whole(node, share)
    return [(args[name], share.along(0)) for name in ("weight", "bias")]


def _heads(node: Node, share: Share, *grouped: str) -> Needs:
    """The inputs that have one head for each group of the result's."""
    args = arguments(node)
    if share.axis != 2:
        raise Decline(f"{value(node).shape[2]} heads do not divide among {len(share.held)} ranks")
    return [(args[n], share.grouped(value(args[n]).shape[2], "KV heads")) for n in grouped]


def _attention(node: Node, share: Share) -> Needs:
    args = arguments(node)
    return [*_heads(node, share, "k", "v"), (args["q"], share), (args.get("sinks"), share.along(0))]


def _recurrence(node: Node, share: Share) -> Needs:
    args = arguments(node)
    by_token = args["v"], args["dt"], args["delta"] and args["delta"].beta
    fixed = args["decay"].rate, args["decay"].bias, args["skip"]
    each_head = [(x, share) for x in by_token] + [(x, share.along(0)) for x in fixed]
    return _heads(node, share, "q", "k") + each_head


def _causal_conv(node: Node, share: Share) -> Needs:
    args = arguments(node)
    return [(args["x"], share), *((args[name], share.along(0)) for name in ("weight", "bias"))]


def _gated_norm(node: Node, share: Share) -> Needs:
    args, (ranks, size) = arguments(node), share.held.shape
    if share.axis == value(node).ndim - 1:
        groups = share.held.reshape(ranks, -1, args["group"])
        if (groups.any(2) != groups.all(2)).any():
            raise Decline(f"{size // args['group']} norm groups do not divide among {ranks} ranks")
    return _elementwise(node, share)


RULES: dict[Any, Rule] = {
    aten.cat.default: _cat,
    aten.expand.default: _elementwise,
    aten.layer_norm.default: _layer_norm,
    aten.mean.dim: _reduction,
    aten.repeat_interleave.self_int: _repeat,
    aten.reshape.default: _reshape,
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.stack.default: _stack,
    aten.sum.dim_IntList: _reduction,
    aten.to.dtype: _elementwise,
    aten.transpose.int: _transpose,
    ops.attention: _attention,
    ops.causal_conv: _causal_conv,
    ops.gated_activation: _elementwise,
    ops.gated_rms_norm: _gated_norm,
    ops.linear: _linear,
    ops.recurrence: _recurrence,
    ops.rms_norm: lambda node, share: _apart_from(node, share, -1),
    ops.rope: _rope,
    ops.sparse_attention: _attention,
}
