from torch.fx import Node

from autodeploy.custom_ops import gated_activation
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import alike, static_shape, value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.activations import activated, activation_name
from autodeploy.transforms.patterns import Capture


@register_pass(Stage.PATTERN_MATCHER)
def match_swiglu_pattern(job: Job) -> None:
    """Recognise the middle of a gated MLP, with SiLU or GELU.

    silu(gate) * up  ->  gated_activation(gate, up, "silu")
    """
    job.rewrite(activated(Capture("gate")) * Capture("up"), to_gated_activation)


def to_gated_activation(edit: Editor, activated: Node, gate: Node, up: Node) -> Node:
    if not alike(gate, up):
        raise Decline("gate and up differ in shape or dtype")
    if 0 in static_shape(value(gate)):
        raise Decline("gate and up are empty")
    return edit.call(gated_activation, gate, up, activation_name(activated))
