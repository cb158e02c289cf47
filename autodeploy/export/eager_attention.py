"""Recognising attention that a model spells out, as SDPA or as two products and a softmax.

What lies between the first product and the softmax varies too much for patterns. It may hold only
ops that are linear in the scores, so it is run on constant scores, which gives its scale, its mask
and its ALiBi slopes.
"""

import functools
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from autodeploy.custom_ops import AttentionOptions, attention
from autodeploy.export.attention_sites import shape_objection
from autodeploy.export.hooks import mask_marker
from autodeploy.export.masks import Probe
from autodeploy.export.packing import CASTS, COPIES, RESHAPES
from autodeploy.export.refusal import refuse
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import arguments, calls, is_pointwise, op_name, static_shape, value
from autodeploy.graph.tidy import ancestors

aten = torch.ops.aten

PRODUCTS = {"matmul", "bmm", "baddbmm"}
SAME_VALUES = CASTS | COPIES | RESHAPES | {"expand"}
LINEAR = {"add", "sub", "mul", "div", "where", "masked_fill", "max", "maximum"}
UNTAGGED = {"where", "masked_fill", "rsub", "__and__", "__or__"}  # pointwise all the same
FILLS = {"zeros": 0, "new_zeros": 0, "ones": 1, "new_ones": 1, "full": None, "new_full": None}
HIDDEN = -1000.0  # a logit this far below the diagonal's is masked
SHORT = 8  # a second length at which to probe


def canonicalize_eager_attention(module: GraphModule, max_seq_len: int) -> None:
    edit, known = Editor(module), {}
    for node in list(module.graph.nodes):
        operands: Any
        if op_name(node) == "scaled_dot_product_attention":
            result, operands = node, list(arguments(node).values())[:3]
            q, k, v = operands
            if arguments(node)["dropout_p"]:
                raise refuse(node, "attention draws random numbers")
        elif op_name(node) == "softmax" and _is_square(node):
            result, operands = _second_product(node), _first_product(node).args[-2:]
            q, k = operands[0], _swap_last(edit.at(result), operands[1])
            v = result.all_input_nodes[-1]
        else:
            continue
        dtype, shape = value(v).dtype, static_shape(value(result))
        q, k, v = (_tokens_first(edit.at(result), node, x, dtype) for x in (q, k, v))
        if cause := shape_objection(q, k, v):
            raise refuse(node, cause)
        if (key := _structure(node, operands)) not in known:  # layers repeat
            known[key] = _fit(node, max_seq_len, value(q).shape[2], dtype)
        out = edit.call(attention, q, k, v, known[key])
        out.meta["spelled_out"] = True
        edit.replace(result, edit.reshape(edit.call(aten.transpose.int, out, 1, 2), shape))


def _is_square(node: Node) -> bool:
    """Whether it is [..., tokens, tokens], with at most one axis before those, for the heads."""
    if not isinstance(result := node.meta.get("val"), Tensor):
        return False
    shape = static_shape(result)
    return shape[-2:] == [-1, -1] and set(shape[:-3]) <= {1} and -1 not in shape[:-2]


def _second_product(softmax: Node) -> Node:
    node, along_keys = softmax, arguments(softmax)["dim"] in (-1, value(softmax).ndim - 1)
    while along_keys and len(node.users) == 1 and _is_square(node):
        previous, (node,) = node, node.users
        if op_name(node) in ("matmul", "bmm") and node.args[0] is previous:
            return node
        if op_name(node) not in SAME_VALUES or arguments(node).get("train"):
            break
    raise refuse(softmax, "attention's probabilities do not go straight into a product with values")


def _first_product(softmax: Node) -> Node:
    nodes = ancestors(softmax, stop=lambda node: op_name(node) in PRODUCTS or not _is_square(node))
    products = [node for node in nodes if op_name(node) in PRODUCTS and _is_square(node)]
    if len(products) != 1:
        raise refuse(softmax, "attention's scores are not one product of queries and keys")
    return products[0]


def _swap_last(edit: Editor, x: Node) -> Node:
    rank = value(x).ndim
    if calls(x, aten.transpose.int) and {d % rank for d in x.args[1:]} == {rank - 2, rank - 1}:
        return x.all_input_nodes[0]
    return edit.call(aten.transpose.int, x, -2, -1)


def _tokens_first(edit: Editor, site: Node, x: Node, dtype: torch.dtype) -> Node:
    """[..., heads, tokens, width] as [1, tokens, heads, width]. Kernels accumulate in float32."""
    if op_name(x) in CASTS and value(x.all_input_nodes[0]).dtype == dtype != value(x).dtype:
        x = x.all_input_nodes[0]
    *leading, tokens, width = static_shape(value(x))
    if tokens != -1 or set(leading[:-1]) - {1} or -1 in (*leading, width):
        raise refuse(site, "attention does not have one query, key and value for each token")
    heads = edit.reshape(edit.cast(x, dtype), [1, math.prod(leading), -1, width])
    return edit.call(aten.transpose.int, heads, 1, 2)


def _structure(site: Node, operands: Collection[Node]) -> int:
    """A hash that is equal for two sites that treat their scores alike."""

    @functools.cache
    def describe(node: Node) -> Any:
        if node in operands:
            return static_shape(value(node))
        return hash(repr((node.target, map_arg((node.args, node.kwargs), describe))))

    return describe(site)


def _fit(site: Node, length: int, heads: int, dtype: torch.dtype) -> AttentionOptions:
    exact = dtype if dtype.itemsize == 2 else None
    short, full = (Probe(site, n, exact) for n in (min(SHORT, length), length))
    at_zero = _logits(short, 0.0)
    scale = float((_logits(short, 1.0) - at_zero).flatten()[0])
    slopes = (at_zero[..., 1, 1] - at_zero[..., 1, 0]).flatten()  # that row is position 1

    def visible(probe: Probe) -> Tensor:
        distance = probe.positions - probe.rows[:, None]
        bias = _logits(probe, 0.0)
        rest = bias - bias.where(distance == 0, 0.0).sum(-1, keepdim=True)
        rest = rest - slopes[:, None, None] * distance
        mask = rest > HIDDEN
        errors = [rest]
        for score in (HIDDEN, -HIDDEN):
            change = _logits(probe, score) - bias
            errors.append(change - scale * score)
        tolerance = 1e-4 + 1e-6 * len(probe.positions) * slopes.abs().max()  # float32's rounding
        if not all((error.where(mask, 0.0).abs() < tolerance).all() for error in errors):
            raise refuse(site, "attention's scores have a bias or a scale that varies by position")
        return mask

    window, chunk = full.classify(visible(full))
    if not short.gives(visible(short), window, chunk):
        raise refuse(site, "the attention mask depends on the number of tokens")
    each_head = tuple(slopes.expand(heads).tolist()) if slopes.any() else None
    return AttentionOptions(scale, window, chunk, slopes=each_head)


def _logits(probe: Probe, score: float) -> Tensor:
    """The probed rows of what the softmax is given, if every product of q and k is `score`."""
    site, distance = probe.site, probe.positions - probe.rows[:, None]
    scores = torch.full(distance.shape, score, dtype=torch.float64)
    scored: set[Node] = set()

    @functools.cache
    def rows(node: Node) -> Any:
        name = op_name(node)
        if calls(node, mask_marker):
            hidden = torch.finfo(value(node).dtype).min
            return torch.zeros_like(scores).masked_fill(~probe.allowed(node), hidden)
        if not _is_square(node) or name in ("index_select", "slice"):
            whole = probe.compute(node)
            if not isinstance(whole, Tensor):
                return whole
            if whole.ndim > 1 and whole.shape[-2] > 1:
                whole = whole[..., probe.rows, :]
            return whole.double() if whole.is_floating_point() else whole
        args = arguments(node)
        if name in FILLS:
            fill = args.get("fill_value", FILLS[name])
            return torch.tensor(fill, dtype=value(node).dtype).expand(distance.shape)
        if name in PRODUCTS:
            scored.add(node)
            added = args["beta"] * rows(args["self"]) if name == "baddbmm" else 0
            return scores * args.get("alpha", 1) + added
        first = rows(source := node.all_input_nodes[0])
        same_shape = name == "expand" or _is_square(source)
        if name in SAME_VALUES and same_shape and not args.get("train"):
            scored.update([node] if source in scored else [])
            return first if value(node).is_floating_point() else first.to(value(node).dtype)
        if name in ("tril", "triu") and source not in scored:
            kept = distance <= args["diagonal"] if name == "tril" else distance >= args["diagonal"]
            return first.where(kept, first.new_zeros(()))
        inputs = map_arg((node.args, node.kwargs), rows)
        linear = name in LINEAR and sum(n in scored for n in node.all_input_nodes) == 1
        elementwise = is_pointwise(node) or name in UNTAGGED
        if linear or (elementwise and scored.isdisjoint(node.all_input_nodes)):
            scored.update([node] if linear else [])
            return node.target(*inputs[0], **inputs[1])  # type: ignore[operator]
        raise refuse(node, f"attention applies `{name}` to its scores or its mask")

    args = arguments(site)
    if op_name(site) == "softmax":
        return rows(args["self"])
    logits = scores * (args["scale"] or value(args["query"]).shape[-1] ** -0.5)
    if args["is_causal"]:
        logits = logits.masked_fill(distance > 0, -1e30)
    if args["attn_mask"] is None:
        return logits
    mask = rows(args["attn_mask"])
    return logits.where(mask, -1e30) if mask.dtype == torch.bool else logits + mask
