import torch
from torch.fx import Node

from autodeploy.custom_ops import attention, rope
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import arguments, calls, static_shape, value
from autodeploy.transforms import Job, Stage, register_pass

aten = torch.ops.aten


@register_pass(Stage.PATTERN_MATCHER)
def match_eager_attention(job: Job) -> None:
    """Finish attention that a model spells out, so that its repeated KV heads are cached once.

    attention(q, repeat(k), repeat(v))  ->  attention(q, k, v)

    Export has found the products and the softmax, or SDPA, since it must check what is left.
    """
    for node in [node for node in job.calls_of(attention) if node.meta.get("spelled_out")]:
        with job.site(node) as edit:
            k, v = (_unrepeated(edit, arguments(node)[name]) for name in "kv")
            if k and v and value(k).shape[2] == value(v).shape[2]:
                edit.replace(node, edit.amend(node, k=k, v=v))


def _unrepeated(edit: Editor, x: Node) -> Node | None:
    """`x` [1, tokens, heads, width] with one head for each run of copies."""
    if calls(x, rope):
        source = _unrepeated(edit, arguments(x)["x"])
        return source and edit.amend(x, x=source)
    if calls(x, aten.reshape.default) and calls(
        copies := x.all_input_nodes[0], aten.expand.default
    ):
        source, (one, tokens, heads, width) = copies.all_input_nodes[0], static_shape(value(x))
        groups = value(copies).shape[2]
        if static_shape(value(source)) == [one, tokens, groups, 1, width] and heads > groups:
            return edit.reshape(source, [one, tokens, groups, width])
    return None
