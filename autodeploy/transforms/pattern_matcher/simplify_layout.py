import torch
from torch.fx import Node

from autodeploy.custom_ops import gated_activation, rms_norm
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import (
    alike,
    arguments,
    calls,
    is_pointwise,
    op_name,
    static_shape,
    token_axis,
    value,
)
from autodeploy.graph.tidy import merge_duplicates
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.patterns import Call, Capture

aten = torch.ops.aten

HEADS_FIRST = Capture("x", lambda x: value(x).ndim == 4 and token_axis(value(x)) == 2)
CHANNELS_FIRST = Capture(
    "x",
    lambda x: (
        (is_pointwise(x) or calls(x, aten.slice.Tensor))
        and static_shape(value(x))[::2] == [1, -1]
        and value(x).ndim == 3
    ),
)
RESHAPED = Call(aten.reshape.default, Capture("x"), ..., shared=True)


@register_pass(Stage.PATTERN_MATCHER)
def simplify_layout(job: Job) -> None:
    """Remove the transposes and reshapes that stand between canonical ops.

    transpose(f(transpose(x)))  ->  f(x), where f works along a head or on channels
    f(reshape(x))               ->  reshape(f(x)), where f is pointwise and x is [1, tokens, ...]
    reshape(reshape(x))         ->  reshape(x), or x
    """
    job.rewrite(Call(aten.transpose.int, HEADS_FIRST, 1, 2), tokens_first)
    job.rewrite(Call(aten.transpose.int, CHANNELS_FIRST, 1, 2), channels_last)
    for node in list(job.module.graph.nodes):
        if is_pointwise(node) or calls(node, gated_activation):
            _keep_leading_axis(job, node)
    job.rewrite(
        Call(aten.reshape.default, RESHAPED, ...),
        lambda edit, root, x: edit.reshape(x, static_shape(value(root))),
    )
    merge_duplicates(job.module.graph)


def tokens_first(edit: Editor, x: Node) -> Node:
    """`x` [1, heads, tokens, width] as [1, tokens, heads, width], computed with no transpose."""
    one, heads, _, width = static_shape(value(x))
    args = arguments(x) if x.op == "call_function" else {}
    if calls(x, aten.transpose.int) and (args["dim0"], args["dim1"]) == (1, 2):
        return args["self"]
    if calls(x, aten.reshape.default) and heads == 1:
        return edit.reshape(x, [one, -1, 1, width])
    if calls(x, aten.slice.Tensor) and args["dim"] == -1:
        return edit.call(aten.slice.Tensor, tokens_first(edit, args["self"]), *x.args[1:])
    if calls(x, aten.cat.default) and args["dim"] == -1:
        return edit.call(aten.cat.default, [tokens_first(edit, p) for p in args["tensors"]], -1)
    if calls(x, aten.expand.default) and static_shape(value(args["self"])) == [1, 1, -1, width]:
        return edit.call(
            aten.expand.default, tokens_first(edit, args["self"]), [1, -1, heads, width]
        )
    if calls(x, rms_norm):
        return edit.amend(x, x=tokens_first(edit, args["x"]))
    raise Decline(f"`{op_name(x)}` works on heads before tokens")


def channels_last(edit: Editor, x: Node) -> Node:
    """`x` [1, channels, tokens] as [1, tokens, channels], computed with no transpose."""
    args = arguments(x) if x.op == "call_function" else {}
    if calls(x, aten.transpose.int) and (args["dim0"], args["dim1"]) == (1, 2):
        return args["self"]
    if calls(x, aten.slice.Tensor) and args["dim"] == -2:
        return edit.call(aten.slice.Tensor, channels_last(edit, args["self"]), -1, *x.args[2:])
    if is_pointwise(x) and all(alike(x, source) for source in x.all_input_nodes):
        return edit.repeat(x, lambda source: channels_last(edit, source))
    raise Decline(f"`{op_name(x)}` works on channels before tokens")


def _keep_leading_axis(job: Job, node: Node) -> None:
    sources = {}
    for flat in node.all_input_nodes:
        if isinstance(value(flat), torch.Tensor) and token_axis(value(flat)) is None:
            continue
        if not calls(flat, aten.reshape.default) or value(flat).ndim != value(node).ndim:
            return
        sources[flat] = flat.all_input_nodes[0]
        if static_shape(value(sources[flat])) != [1, *static_shape(value(flat))]:
            return
    if sources:
        result = job.edit.at(node).repeat(node, lambda n: sources.get(n, n))
        job.edit.replace(node, job.edit.reshape(result, static_shape(value(node))))
        job.report.matches += 1
