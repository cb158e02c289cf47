from torch.fx import Node

from autodeploy.custom_ops import gated_activation, linear
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.fusion.fuse_gemms import stack_weights
from autodeploy.transforms.patterns import Anything, Call, Capture, Scalar, columns

X, ACTIVATION = Capture("x"), Anything("activation")
GATE = Call(linear, X, Anything(), Anything(), name="gate")
UP = Call(linear, X, Anything(), Anything(), name="up")
BOTH = Call(linear, X, Anything(), Anything(), name="both")
HALVES = columns(BOTH, 0, Scalar("half")), columns(BOTH, Scalar("half"), Scalar("end"))


@register_pass(Stage.FUSION)
def fuse_swiglu(job: Job) -> None:
    """Run a gated MLP's gate, up projection and activation as one op.

    gated_activation(linear(x, gate), linear(x, up))  ->  linear(x, cat(gate, up), gated=True)
    """
    job.rewrite(Call(gated_activation, GATE, UP, ACTIVATION), from_two_linears)
    job.rewrite(Call(gated_activation, *HALVES, ACTIVATION), from_one_linear)


def from_two_linears(edit: Editor, x: Node, gate: Node, up: Node, activation: str) -> Node:
    return edit.call(linear, x, *stack_weights(edit, [gate, up]), activation=activation, gated=True)


def from_one_linear(edit: Editor, both: Node, end: int, activation: str) -> Node:
    if end != value(both).shape[-1]:
        raise Decline("the linear layer has outputs besides gate and up")
    return edit.amend(both, activation=activation, gated=True)
