import torch
from torch.fx import Node

from autodeploy.custom_ops import rms_norm
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import static_shape, value
from autodeploy.graph.tidy import merge_duplicates
from autodeploy.transforms import Job, Stage, register_pass
from autodeploy.transforms.patterns import Call, Capture, Pattern

aten = torch.ops.aten

X = Capture("x")
HEADS = Capture("x", lambda found: value(found).ndim == 4)


def swapped(x: Pattern) -> Call:
    return Call(aten.transpose.int, x, 1, 2, shared=True)


@register_pass(Stage.PATTERN_MATCHER)
def simplify_layout(job: Job) -> None:
    """Remove the transposes and reshapes that stand between canonical ops.

    rms_norm(transpose(x))   ->  transpose(rms_norm(x))
    transpose(transpose(x))  ->  x
    reshape(reshape(x))      ->  reshape(x), or x
    """
    job.rewrite(Call(rms_norm, swapped(HEADS), ...), norm_first)
    job.rewrite(swapped(swapped(X)), lambda edit, x: x)
    job.rewrite(
        Call(aten.reshape.default, Call(aten.reshape.default, X, ..., shared=True), ...),
        lambda edit, root, x: edit.reshape(x, static_shape(value(root))),
    )
    merge_duplicates(job.module.graph)


def norm_first(edit: Editor, root: Node, x: Node) -> Node:
    return edit.call(aten.transpose.int, edit.amend(root, x=x), 1, 2)
