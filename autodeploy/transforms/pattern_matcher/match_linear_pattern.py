import math

import torch
from torch.fx import Node

from autodeploy.checkpoint.recipes import Transposed
from autodeploy.custom_ops import linear
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import recipe, static_shape, value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.patterns import Anything, Call, Capture, Weight

aten = torch.ops.aten
X, WEIGHT, BIAS = Capture("x"), Weight("weight"), Anything("bias")


@register_pass(Stage.PATTERN_MATCHER)
def match_linear_pattern(job: Job) -> None:
    """Give every product with a weight matrix one op and one weight layout.

    aten.linear(x, weight, bias)  ->  linear(x, weight, bias)
    aten.addmm(bias, x, weight)   ->  linear(x, weight.T, bias)
    """
    job.rewrite(Call(aten.linear.default, X, WEIGHT, BIAS), from_linear)
    job.rewrite(Call(aten.addmm.default, BIAS, X, WEIGHT), from_addmm)


def from_linear(edit: Editor, root: Node, x: Node, weight: Node, bias: Node | None) -> Node:
    if value(weight).ndim != 2 or value(weight).dtype != value(x).dtype:
        raise Decline("the weight is not a matrix of the input's dtype")
    if 0 in value(weight).shape:
        raise Decline("the weight is empty")
    if bias is not None and (not recipe(bias) or value(bias).shape != value(weight).shape[:1]):
        raise Decline("the bias is not a weight with one value for each output")
    *leading, width = static_shape(value(x))
    if math.prod(leading) == -1:  # nothing but the tokens
        x = edit.reshape(x, [1, -1, width])
    return edit.reshape(edit.call(linear, x, weight, bias), static_shape(value(root)))


def from_addmm(edit: Editor, root: Node, x: Node, weight: Node, bias: Node) -> Node:
    return from_linear(edit, root, x, edit.weight(Transposed.of(weight.meta["recipe"])), bias)
