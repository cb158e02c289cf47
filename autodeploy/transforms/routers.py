"""Recognising a router.

Models spell the same few routers in many ways. So the parameters are read off the ops, and the
ops are then run on made-up logits and must give exactly what `choose_experts` gives.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from autodeploy.custom_ops import Router, linear
from autodeploy.custom_ops.routing import choose_experts
from autodeploy.graph.nodes import arguments, calls, op_name, recipe, static_shape, value
from autodeploy.graph.tidy import extract
from autodeploy.transforms.matcher import Decline

aten = torch.ops.aten

# Nothing here has a threshold that made-up logits could fail to reach, as a clamp would.
ROUTER_OPS = {
    "softmax", "_softmax", "sigmoid", "topk", "max", "amax", "sum", "add", "mul", "div", "gather",
    "scatter", "masked_fill", "zeros_like", "bitwise_not", "expand", "reshape", "to", "getitem",
}  # fmt: skip


class RouterRecogniser:
    """Layers repeat, so it remembers the routers that it has seen."""

    def __init__(self) -> None:
        self._known: dict[str, Router | None] = {}

    def __call__(self, x: Node, ids: Node, weights: Node) -> Router:
        nodes, logits, corrections = _walk(ids, weights)
        source, weight, bias = (n and _uncast(n) for n in list(arguments(logits).values())[:3])
        if source is not _uncast(x) or not recipe(weight) or (bias and not recipe(bias)):
            raise Decline("the router's logits are not a stored linear layer of the experts' input")
        experts = value(weight).shape[0]
        if [value(node).shape for node in corrections] not in ([], [(experts,)]):
            raise Decline("the router has weights besides one correction for each expert")

        program = extract(nodes, [logits, *corrections], [ids, weights])
        key = f"{experts} {program.code}"
        if key not in self._known:
            candidates = _candidates(nodes, value(ids).shape[-1], experts)
            self._known[key] = _agreeing(
                program, static_shape(value(logits)), corrections, candidates
            )
        if (router := self._known[key]) is None:
            raise Decline("the router is not softmax or sigmoid with top-k, grouped or plain")
        return router._replace(weight=weight, bias=bias, correction=next(iter(corrections), None))


def _uncast(node: Node) -> Node:
    """The node behind any reshapes and casts to float32."""
    while calls(node, aten.reshape.default) or (
        calls(node, aten.to.dtype) and value(node).dtype == torch.float32
    ):
        node = node.all_input_nodes[0]
    return node


def _walk(*results: Node) -> tuple[list[Node], Node, list[Node]]:
    """The ops from the logits to `results`, the logits' node, and the weights on the way."""
    found: set[Node] = set()
    products, weights, queue = set(), set(), list(results)
    while queue:
        node = queue.pop()
        if recipe(node):
            weights.add(node)
        elif calls(node, aten.linear.default) or (
            calls(node, linear) and node.kwargs.keys() <= {"bias"}
        ):
            products.add(node)
        elif op_name(node) not in ROUTER_OPS:
            raise Decline(f"the router uses `{op_name(node)}`")
        elif node not in found:
            found.add(node)
            queue += node.all_input_nodes
    if len(products) != 1:
        raise Decline("the router does not have exactly one linear layer")
    return sorted(found), products.pop(), sorted(weights)


def _candidates(nodes: list[Node], top_k: int, experts: int) -> Iterator[Router]:
    def scalars(name: str, argument: str) -> list[float]:
        given = (arguments(node).get(argument) for node in nodes if op_name(node) == name)
        return [float(x) for x in given if isinstance(x, int | float)]

    groupings: list[tuple[Any, ...]] = [()]
    for node in nodes:
        if op_name(node) == "topk" and (excluded := scalars("masked_fill", "value")):
            groups, top_groups = value(node.all_input_nodes[0]).shape[-1], arguments(node)["k"]
            if top_groups < groups < experts and experts % groups == 0:
                groupings += [(groups, top_groups, best, excluded[0]) for best in (1, 2)]
    sigmoid = any(op_name(node) == "sigmoid" for node in nodes)
    scale = math.prod(scalars("mul", "other"), start=1.0)
    for grouping, renormalise in itertools.product(
        groupings, [None, sum(scalars("add", "other"), 0.0)]
    ):
        yield Router(None, None, None, top_k, sigmoid, renormalise, scale, *grouping)


def _agreeing(
    program: GraphModule, shape: list[int], corrections: list[Node], candidates: Iterator[Router]
) -> Router | None:
    """The first candidate that matches `program`. In float64, neither ties nor rounding intrude."""
    for node in program.graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _as_float64)
    program.recompile()
    generator, experts = torch.Generator().manual_seed(0), shape[-1]
    spreads = torch.logspace(-1, 0.7, 512, dtype=torch.float64)[:, None]
    logits = torch.randn(512, experts, generator=generator).double() * spreads - 1
    correction = torch.randn(experts, generator=generator).double() / 4 if corrections else None

    def dense(ids: Tensor, weights: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter(1, ids, weights)

    expected = dense(*program(logits.view(shape), *[correction] * len(corrections)))
    for router in candidates:
        found = dense(*choose_experts(logits, router._replace(correction=correction)))
        if torch.allclose(found, expected, rtol=1e-9, atol=0):
            return router
    return None


def _as_float64(argument: Any) -> Any:
    is_float = isinstance(argument, torch.dtype) and argument.is_floating_point
    return torch.float64 if is_float else argument
