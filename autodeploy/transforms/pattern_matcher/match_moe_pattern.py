from typing import Any

import torch
from torch.fx import Node

from autodeploy.checkpoint.recipes import Deinterleaved, Transposed
from autodeploy.custom_ops import Experts, expert_linear, gated_activation, moe
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import arguments, recipe, static_shape, value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.activations import activated, activation_name
from autodeploy.transforms.patterns import (
    Anything,
    Call,
    Capture,
    OneOf,
    Scalar,
    columns,
    maybe_cast,
)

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


@register_pass(Stage.PATTERN_MATCHER)
def match_moe_pattern(job: Job) -> None:
    """Recognise a mixture of experts: gated, ungated or clamped, with or without biases.

    sum(weights * expert_linear(activation(expert_linear(x, ids)), ids))  ->  moe(x, ...)

    With any other activation the two products stay, and CUDA graphs are off.
    """
    job.rewrite(maybe_cast(MIXED), to_moe)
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


def _parameters(edit: Editor, product: Node, interleaved: bool) -> list[Any]:
    """Its weight as [experts, outputs, inputs] and its bias, with any gate in the first half."""
    args = arguments(product)
    weight, bias = recipe(args["weight"]), recipe(args["bias"])
    if weight is None or (bias is None) != (args["bias"] is None):
        raise Decline("the experts' weights are computed, not stored")
    recipes = Transposed.of(weight) if args["transposed"] else weight, bias
    return [r and edit.weight(Deinterleaved.of(r) if interleaved else r) for r in recipes]
