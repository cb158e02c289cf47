import math

import torch
from torch.fx import Node

from autodeploy.custom_ops import Norm, gated_rms_norm, recurrence, rms_norm
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import calls, static_shape, value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.patterns import (
    Anything,
    Call,
    Capture,
    OneOf,
    Pattern,
    Weight,
    maybe_cast,
    maybe_reshaped,
)

aten = torch.ops.aten

X = maybe_cast(maybe_reshaped(Capture("x", lambda x: calls(x, recurrence))), torch.float32)
LOGITS = maybe_cast(Capture("gate"), torch.float32)
GATE = OneOf(Call(aten.silu.default, LOGITS), Call(aten.sigmoid.default, LOGITS, name="sigmoid"))
WEIGHT = maybe_reshaped(Weight("weight"))


def normalised(x: Pattern) -> Pattern:
    """A norm over groups of columns. Its weight, if it spans the groups, comes afterwards."""
    norm = Call(rms_norm, maybe_reshaped(maybe_cast(x, torch.float32)), Anything("norm"), name="op")
    scaled = Call(aten.mul.Tensor, maybe_cast(maybe_reshaped(norm)), WEIGHT, name="scaled")
    return maybe_reshaped(OneOf(scaled, norm))


GATE_FIRST = normalised(Call(aten.mul.Tensor, X, GATE, name="gated_input"))
GATE_LAST = Call(aten.mul.Tensor, normalised(X), GATE, name="gated_output")


@register_pass(Stage.PATTERN_MATCHER)
def match_gated_rmsnorm_pattern(job: Job) -> None:
    """Recognise the norm after a recurrence, which has a gate and works on groups of columns.

    rms_norm(x * silu(gate))  or  rms_norm(x) * silu(gate)  ->  gated_rms_norm(x, gate, ...)
    """
    job.rewrite(maybe_cast(OneOf(GATE_LAST, GATE_FIRST)), to_gated_norm)


def to_gated_norm(
    edit: Editor,
    root: Node,
    x: Node,
    gate: Node,
    op: Node,
    norm: Norm,
    weight: Node | None = None,
    scaled: Node | None = None,
    sigmoid: Node | None = None,
    gated_input: Node | None = None,
    gated_output: Node | None = None,
) -> Node:
    width, group = math.prod(value(x).shape[2:]), value(op).shape[-1]
    shape, gated = static_shape(value(gate)), gated_input or gated_output
    assert gated is not None
    if any(static_shape(value(n)) != shape for n in gated.all_input_nodes) or width % group:
        raise Decline("the gate does not have one value for each of the norm's")
    if scaled and weight:
        factor = next(n for n in scaled.all_input_nodes if -1 not in static_shape(value(n)))
        fits = static_shape(value(scaled))[-value(factor).ndim :] == list(value(factor).shape)
        if norm.weight or not fits or value(weight).shape != (width,):
            raise Decline("the weight does not have one value for each column")
    norm = norm._replace(weight=weight or norm.weight, dtype=value(root).dtype)
    x, gate = (edit.reshape(node, [1, -1, width]) for node in (x, gate))
    y = edit.call(gated_rms_norm, x, gate, norm, group, bool(sigmoid), bool(gated_input))
    return edit.reshape(y, static_shape(value(root)))
