"""Computing a share of a value: the need moves back through its ops, until it meets weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress

import numpy as np
import torch
from torch.fx import Node

from autodeploy.checkpoint.recipes import Concatenated
from autodeploy.checkpoint.slices import sliced
from autodeploy.custom_ops import attention
from autodeploy.graph.nodes import arguments, op_name, origin, recipe, static_shape, value
from autodeploy.transforms import Decline, Job
from autodeploy.transforms.sharding.shares import Share, needs, op_axis

aten = torch.ops.aten


@contextmanager
def on_block_borders() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Decline(f"the weight is quantized, and {error}") from error


class Region:
    """The ops that exist only to give `consumer` the input `result`, of which it needs a share.

    It is planned for all ranks at once, so that they all split it or all decline.
    """

    def __init__(self, job: Job, consumer: Node, result: Node, share: Share) -> None:
        self._job, self._rank = job, job.module.meta.get("rank", 0)
        self.shares: dict[Node, Share] = {}  # the last op first
        self._needs: dict[Node, dict[Node, Share]] = {}
        self._built: dict[Node, Node] = {}
        asked = {result: {consumer: share}}
        while asked:
            node = max(asked)  # all of its users have been planned
            self.shares[node] = _union(node, asked.pop(node))
            self._needs[node] = needs(node, self.shares[node])
            for source, part in self._needs[node].items():
                if not recipe(source):
                    asked.setdefault(source, {})[node] = part

    def build(self) -> Node:
        """Add this rank's ops to the graph, and return its share of the result."""
        for node in reversed(self.shares):
            self._built[node] = self._rebuild(node)
        return self._built[next(iter(self.shares))]

    def _rebuild(self, node: Node) -> Node:
        edit, share, parts = self._job.edit.at(node), self.shares[node], self._needs[node]
        local = {source: self._part(source, part) for source, part in parts.items()}
        first = local.get(node.all_input_nodes[0], node.all_input_nodes[0])
        if node.target in (aten.reshape.default, aten.expand.default):
            expands = node.target is aten.expand.default
            sizes = [*arguments(node)["size"]] if expands else static_shape(value(node))
            sizes[share.axis] = share.size
            return edit.call(node.target, first, sizes)
        if node.target is aten.slice.Tensor and op_axis(node) == share.axis:
            return first
        if node.target is aten.repeat_interleave.self_int and op_axis(node) == share.axis:
            repeats = share.size // value(first).shape[share.axis]
            return edit.call(node.target, first, repeats, share.axis)
        built = edit.repeat(node, lambda source: local.get(source, source))
        return self._own_heads(built, share) if node.target is attention else built

    def _own_heads(self, site: Node, share: Share) -> Node:
        scales = self._job.exported.cache_scales.get(origin(site).module, ())
        if any(math.prod(scale.shape) > 1 for scale in scales):
            raise Decline("the KV cache has a scale for each head")
        if (options := arguments(site)["options"]).slopes is None:
            return site
        slopes = tuple(compress(options.slopes, share.held[self._rank]))
        return self._job.edit.amend(site, options=options._replace(slopes=slopes))

    def _part(self, source: Node, part: Share) -> Node:
        edit = self._job.edit
        if weight := recipe(source):
            with on_block_borders():
                runs = [sliced(weight, part.axis, *run) for run in part.runs(self._rank)]
                return edit.weight(Concatenated.of(*runs, dim=part.axis) if runs[1:] else runs[0])
        held, built = self.shares[source].held, self._built[source]
        if np.array_equal(held, part.held):
            return built
        wanted = part.held[held].reshape(len(held), -1)
        places = np.flatnonzero(wanted[0])
        step = int(places[1] - places[0]) if len(places) > 1 else 1
        if (wanted != wanted[0]).any() or (np.diff(places) != step).any():
            raise Decline(f"the users of `{op_name(source)}` need scattered parts of it")
        dim = -1 if part.axis == value(built).ndim - 1 else part.axis
        return edit.call(aten.slice.Tensor, built, dim, int(places[0]), int(places[-1]) + 1, step)


def _union(node: Node, asked: dict[Node, Share]) -> Share:
    for user in node.users:
        if user not in asked:
            reader = f"`{op_name(user)}` in {origin(user).module}"
            raise Decline(f"the result of `{op_name(node)}` is also read whole by {reader}")
    (axis, *others) = {share.axis for share in asked.values()}
    if others:
        raise Decline(f"the users of `{op_name(node)}` split it along different axes")
    held = np.logical_or.reduce([share.held for share in asked.values()])
    counts = [each.sum(1) for each in (held, *(share.held for share in asked.values()))]
    if any(count.min() != count.max() or not count.all() for count in counts):
        raise Decline(f"the result of `{op_name(node)}` does not divide among {len(held)} ranks")
    return Share(axis, held)
