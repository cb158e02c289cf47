import torch
from torch.fx import Node

from autodeploy.custom_ops import Decay, Delta, recurrence
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import arguments, calls, static_shape, token_axis, value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.patterns import (
    Anything,
    Call,
    Capture,
    OneOf,
    maybe_cast,
    maybe_reshaped,
)

aten = torch.ops.aten


def is_fixed(node: object) -> bool:
    return isinstance(node, Node) and token_axis(value(node)) is None


INPUT = maybe_cast(Capture("dt"), torch.float32)
BIASED = maybe_reshaped(Call(aten.add.Tensor, INPUT, Capture("bias", is_fixed), name="biased"))
SOFTPLUS = OneOf(
    Call(aten.softplus.default, BIASED),
    Call(
        aten.where.self,
        Call(aten.gt.Scalar, BIASED, 20.0),
        BIASED,
        Call(aten.log.default, Call(aten.exp.default, BIASED) + 1.0),
    ),
)
LOG_DECAY = maybe_reshaped(
    Call(aten.mul.Tensor, SOFTPLUS, Capture("rate", is_fixed), name="scaled")
)
Q, K = (
    Call(aten.repeat_interleave.self_int, Capture(name), Anything("repeats"), 2, ...)
    for name in "qk"
)


@register_pass(Stage.FUSION)
def fold_delta_gates(job: Job) -> None:
    """Move a delta rule's gates, and the repeating of its keys, into the recurrence.

    recurrence(repeat(q), repeat(k), v, rate * softplus(dt + bias), beta=sigmoid(b))
        ->  recurrence(q, k, v, dt, Decay(rate, bias, softplus=True), Delta(b, sigmoid=True))
    """
    job.rewrite(Call(recurrence, Q, K, ...), lambda edit, root, q, k: edit.amend(root, q=q, k=k))
    job.rewrite(Call(recurrence, ..., dt=LOG_DECAY, decay=Decay()), fold_decay)
    for node in job.calls_of(recurrence):
        delta: Delta | None = arguments(node)["delta"]
        if delta and not delta.sigmoid and calls(delta.beta, aten.sigmoid.default):
            with job.site(node) as edit:
                logits = delta._replace(beta=delta.beta.args[0], sigmoid=True)
                edit.replace(node, edit.amend(node, delta=logits))


def fold_decay(
    edit: Editor, root: Node, dt: Node, bias: Node, rate: Node, biased: Node, scaled: Node
) -> Node:
    shape = static_shape(value(arguments(root)["dt"]))
    heads, width = shape[2:]
    rate_shape = [1] * (value(scaled).ndim - value(rate).ndim) + list(value(rate).shape)
    if (
        static_shape(value(dt)) != static_shape(value(biased))
        or token_axis(value(dt)) != 1
        or value(bias).numel() != heads * width
        or static_shape(value(scaled))[:3] != shape[:3]
        or rate_shape[:3] != [1, 1, heads]
    ):
        raise Decline("the bias and the rate are not given for each head")
    rate = edit.reshape(rate, [heads, value(rate).numel() // heads])
    decay = Decay(rate, edit.reshape(bias, [heads, width]), softplus=True)
    return edit.amend(root, dt=edit.reshape(dt, shape), decay=decay)
