"""The rules for gated MLPs. They serve every weight format; passes choose which sites they take."""

from collections.abc import Callable, Iterator

from torch.fx import Node

from autodeploy.custom_ops import gated_activation, linear
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import alike, arguments, behind, calls, recipe, static_shape, value
from autodeploy.transforms import Decline, Job
from autodeploy.transforms.activations import activated, activation_name
from autodeploy.transforms.patterns import Anything, Call, Capture, Match, Pattern, Scalar, columns
from autodeploy.transforms.stacking import stack_weights

X, ACTIVATION = Capture("x"), Anything("activation")
GATE = Call(linear, X, Anything(), Anything(), name="gate")
UP = Call(linear, X, Anything(), Anything(), name="up")
BOTH = Call(linear, X, Anything(), Anything(), name="both")
HALVES = columns(BOTH, 0, Scalar("half")), columns(BOTH, Scalar("half"), Scalar("end"))


def is_nvfp4_product(node: Node) -> bool:
    node = behind(node, {"slice", "reshape"})
    weight = recipe(arguments(node)["weight"]) if calls(node, linear) else None
    return bool(weight and weight.quantized and weight.quantized.format.name == "nvfp4")


def match_gated_activations(job: Job, takes: Callable[[Node], bool]) -> None:
    """`takes` is given each site's gate."""
    job.rewrite(activated(Capture("gate", takes)) * Capture("up"), _to_gated_activation)


def fuse_gated_mlps(job: Job, takes: Callable[[Node], bool]) -> None:
    """`takes` is given each site's gate."""
    for gate, up, rule in ((GATE, UP, _from_two_linears), (*HALVES, _from_one_linear)):
        job.rewrite(Call(gated_activation, _Only(gate, takes), up, ACTIVATION), rule)


class _Only(Pattern):
    def __init__(self, pattern: Pattern, takes: Callable[[Node], bool]) -> None:
        self.pattern, self.takes = pattern, takes

    def match(self, found: Node, so_far: Match) -> Iterator[Match]:
        return self.pattern.match(found, so_far) if self.takes(found) else iter(())


def _to_gated_activation(edit: Editor, activated: Node, gate: Node, up: Node) -> Node:
    if not alike(gate, up):
        raise Decline("gate and up differ in shape or dtype")
    if 0 in static_shape(value(gate)):
        raise Decline("gate and up are empty")
    return edit.call(gated_activation, gate, up, activation_name(activated))


def _from_two_linears(edit: Editor, x: Node, gate: Node, up: Node, activation: str) -> Node:
    return edit.call(linear, x, *stack_weights(edit, [gate, up]), activation=activation, gated=True)


def _from_one_linear(edit: Editor, both: Node, end: int, activation: str) -> Node:
    if end != value(both).shape[-1]:
        raise Decline("the linear layer has outputs besides gate and up")
    return edit.amend(both, activation=activation, gated=True)
