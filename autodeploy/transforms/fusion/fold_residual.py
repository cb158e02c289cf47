import operator

from torch.fx import Node

from autodeploy.custom_ops import Norm, add_rms_norm, join, linear, moe, rms_norm
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import alike, calls
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.patterns import Anything, Call, Capture, OneOf

LINEAR = OneOf(*(Call(op, ..., residual=None, name="producer") for op in (linear, moe)))
RESIDUAL, NORM = Capture("residual"), Anything("norm")
BEFORE_NORM = OneOf(
    Call(add_rms_norm, RESIDUAL, LINEAR, NORM), Call(add_rms_norm, LINEAR, RESIDUAL, NORM)
)


@register_pass(Stage.FUSION)
def fold_residual(job: Job) -> None:
    """Add the residual in the epilogue of the linear layer or MoE that produces the other term.

    linear(x) + residual               ->  linear(x, residual=residual)
    add_rms_norm(linear(x), residual)  ->  rms_norm(linear(x, residual=residual))

    One program then adds each value once, where a prologue would add it in every program.
    """
    job.rewrite(BEFORE_NORM, fold_before_norm)
    job.rewrite(LINEAR + RESIDUAL, fold)


def fold(edit: Editor, producer: Node, residual: Node) -> Node:
    if residual is producer or not alike(producer, residual):
        raise Decline("the other term is not a separate tensor of the same shape and dtype")
    if calls(residual, operator.getitem) and calls(residual.args[0], join):
        raise Decline("the other term comes from another stream, which this op runs beside")
    return edit.amend(producer, residual=residual)


def fold_before_norm(edit: Editor, producer: Node, residual: Node, norm: Norm) -> tuple[Node, Node]:
    total = fold(edit, producer, residual)
    return edit.call(rms_norm, total, norm), total
