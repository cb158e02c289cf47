import operator

from torch.fx import Node

from autodeploy.custom_ops import join, linear, moe
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import alike, calls
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.patterns import Call, Capture, OneOf

PRODUCER = OneOf(*(Call(op, ..., residual=None, name="producer") for op in (linear, moe)))


@register_pass(Stage.FUSION)
def fold_residual(job: Job) -> None:
    """Move an add that no RMSNorm has taken into the linear layer or MoE that produces one term.

    linear(x) + residual  ->  linear(x, residual=residual)
    """
    job.rewrite(PRODUCER + Capture("residual"), fold)


def fold(edit: Editor, producer: Node, residual: Node) -> Node:
    if residual is producer or not alike(producer, residual):
        raise Decline("the other term is not a separate tensor of the same shape and dtype")
    if calls(residual, operator.getitem) and calls(residual.args[0], join):
        raise Decline("the other term comes from another stream, which this op runs beside")
    return edit.amend(producer, residual=residual)
