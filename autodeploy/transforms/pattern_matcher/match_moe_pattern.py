import math
import operator
from typing import Any

import torch
from torch.fx import Node

from autodeploy.checkpoint.recipes import Deinterleaved, Transposed
from autodeploy.custom_ops import Experts, expert_linear, gated_activation, moe
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import arguments, calls, op_name, recipe, static_shape, value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.activations import activated, activation_name
from autodeploy.transforms.patterns import (
    Anything,
    Call,
    Capture,
    OneOf,
    Scalar,
    Weight,
    columns,
    maybe_cast,
)
from autodeploy.transforms.weights import computed_recipe

aten = torch.ops.aten

IDS, HALF, END, LIMIT = Capture("ids"), Scalar("half"), Scalar("end"), Scalar("limit")
UP = Call(expert_linear, Capture("x"), IDS, ..., name="up")
GATED = Call(gated_activation, columns(UP, 0, HALF), columns(UP, HALF, END), Anything("activation"))
GATE = Call(aten.clamp.default, columns(UP, 0, END, 2), None, LIMIT)
LINEAR_PART = Call(aten.clamp.default, columns(UP, 1, END, 2), Scalar("floor"), LIMIT) + 1
CLAMPED = LINEAR_PART * (GATE * Call(aten.sigmoid.default, GATE * Scalar("alpha")))
DOWN = Call(expert_linear, OneOf(GATED, CLAMPED, activated(UP)), IDS, ..., name="down")
SHARES = Call(aten.reshape.default, Capture("weights"), ...)
MIXED = Call(aten.sum.dim_IntList, Call(aten.reshape.default, DOWN, ...) * SHARES, [1])

# Every expert runs on every token, scaled by a share that is 0 unless the expert was chosen.
NONE_CHOSEN = Call(aten.full_like.default, Capture("logits"), -math.inf, ...)
CHOSEN = Call(aten.scatter.src, NONE_CHOSEN, 1, IDS, Capture("scores"))
ALL_SHARES = maybe_cast(Call(aten.sigmoid.default, maybe_cast(CHOSEN, torch.float32)))
SCALED = Call(aten.expand.default, Capture("x"), ...) * Call(
    aten.reshape.default, Call(aten.transpose.int, ALL_SHARES, 0, 1), ...
)
ALL_UP = Call(aten.bmm.default, SCALED, Weight("up"))
ALL_GATED = Call(
    gated_activation, columns(ALL_UP, 0, HALF), columns(ALL_UP, HALF, END), Anything("activation")
)
ALL_MIXED = Call(aten.sum.dim_IntList, Call(aten.bmm.default, ALL_GATED, Weight("down")), [0])


@register_pass(Stage.PATTERN_MATCHER)
def match_moe_pattern(job: Job) -> None:
    """Recognise a mixture of experts: gated, ungated or clamped, with or without biases.

    sum(weights * expert_linear(activation(expert_linear(x, ids)), ids))  ->  moe(x, ...)
    sum(bmm(activation(bmm(x * shares, up)), down))  ->  moe(x * shares, ...) for the chosen only

    With any other activation the two products stay, and CUDA graphs are off.
    """
    job.rewrite(maybe_cast(MIXED), to_moe)
    job.rewrite(ALL_MIXED, from_every_expert)
    for node in job.calls_of(expert_linear)[::2]:
        job.decline(node, "the experts are not two products around a known activation")


def to_moe(
    edit: Editor,
    root: Node,
    x: Node,
    ids: Node,
    weights: Node,
    up: Node,
    down: Node,
    end: int | None = None,
    activation: str | None = None,
    activated: Node | None = None,
    limit: float | None = None,
    floor: float | None = None,
    alpha: float = 1.0,
) -> Node:
    if end not in (None, value(up).shape[-1]) or floor != (limit and -limit):
        raise Decline("the activation does not use the first product as a gate and its partner")
    if value(root).dtype != value(x).dtype:
        raise Decline("the experts' sum has another dtype than their input")
    up_weight, up_bias = _parameters(edit, up, interleaved=limit is not None)
    down_weight, down_bias = _parameters(edit, down, interleaved=False)
    name = activation or (activation_name(activated) if activated else "silu")
    experts = Experts(up_weight, down_weight, up_bias, down_bias, name, bool(end), limit, alpha)
    shape, weights = static_shape(value(x)), edit.reshape(weights, static_shape(value(ids)))
    return edit.reshape(edit.call(moe, edit.reshape(x, [1, *shape]), experts, ids, weights), shape)


def from_every_expert(
    edit: Editor, root: Node, x: Node, ids: Node, scores: Node, up: Node, down: Node, end: int,
    activation: str,
) -> Node:  # fmt: skip
    hidden, top_k = value(up).shape[1], value(ids).shape[1]
    if end != value(up).shape[2] or static_shape(value(x)) != [1, -1, hidden]:
        raise Decline("the first product is not a gate and its partner for each token")
    if not calls(ids, operator.getitem) or op_name(ids.all_input_nodes[0]) != "topk":
        raise Decline("a token may choose an expert twice")
    shares = edit.call(aten.sigmoid.default, edit.cast(scores, torch.float32))
    shares = edit.reshape(edit.cast(shares, value(x).dtype), [1, -1, top_k, 1])
    rows = edit.call(aten.mul.Tensor, edit.reshape(x, [1, -1, 1, hidden]), shares)
    ups, downs = (edit.weight(Transposed.of(weight.meta["recipe"])) for weight in (up, down))
    experts, ids = Experts(ups, downs, None, None, activation, True), edit.reshape(ids, [-1, 1])
    ones = edit.call(aten.ones_like.default, ids, dtype=torch.float32)
    y = edit.call(moe, edit.reshape(rows, [1, -1, hidden]), experts, ids, ones)
    if top_k > 1:
        y = edit.call(aten.sum.dim_IntList, edit.reshape(y, [-1, top_k, hidden]), [1])
    return edit.reshape(y, static_shape(value(root)))


def _parameters(edit: Editor, product: Node, interleaved: bool) -> list[Any]:
    """Its weight as [experts, outputs, inputs] and its bias, with any gate in the first half."""
    args = arguments(product)
    weight, bias = computed_recipe(args["weight"]), recipe(args["bias"])
    if weight is None or (bias is None) != (args["bias"] is None):
        raise Decline("the experts' weights are computed, not stored")
    recipes = Transposed.of(weight) if args["transposed"] else weight, bias
    return [r and edit.weight(Deinterleaved.of(r) if interleaved else r) for r in recipes]
