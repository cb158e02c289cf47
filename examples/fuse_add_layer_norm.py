import torch

from autodeploy.custom_ops.registry import custom_op
from autodeploy.graph.nodes import alike
from autodeploy.transforms import Decline, Stage, register_pass
from autodeploy.transforms.patterns import Anything, Call, Capture, Scalar, Weight

aten = torch.ops.aten
TOTAL = Call(aten.add.Tensor, Capture("x"), Capture("y"), name="total", shared=True)
WEIGHTS = Weight("w"), Weight("b")
NORM = Call(aten.layer_norm.default, TOTAL, [Anything()], *WEIGHTS, Scalar("eps"), ...)


@custom_op(fake=lambda args: (args["x"], args["x"]))
def add_layer_norm(x, y, weight, bias, eps):
    return torch.layer_norm(total := x + y, weight.shape, weight, bias, eps), total


def fuse(edit, total, x, y, w, b, eps):
    if not alike(x, y):
        raise Decline("the add broadcasts or changes the dtype")
    fused = edit.call(add_layer_norm, x, y, w, b, eps)
    total.replace_all_uses_with(edit.item(fused, 1))
    return edit.item(fused, 0)


@register_pass(Stage.FUSION)
def fuse_add_layer_norm(job):
    """total = x + y; layer_norm(total)  ->  add_layer_norm(x, y), which also gives the total"""
    job.rewrite(NORM, fuse)
