import torch
from torch.fx import Node

from autodeploy.custom_ops import Norm, rms_norm
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import arguments, value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.patterns import (
    Anything,
    Call,
    Capture,
    OneOf,
    Scalar,
    Weight,
    maybe_cast,
)

aten = torch.ops.aten

X = maybe_cast(Capture("x"), torch.float32)
SQUARES = OneOf(X**2, X * X, Call(aten.square.default, X))
VARIANCE = Call(aten.mean.dim, SQUARES, [-1], True, name="variance") + Scalar("eps")
NORMALISED = Call(aten.mul.Tensor, X, OneOf(Call(aten.rsqrt.default, VARIANCE), VARIANCE**-0.5))
WEIGHT = maybe_cast(Weight("weight"), torch.float32)
SHIFTED = Call(aten.add.Tensor, WEIGHT, Scalar("offset"), name="shifted", shared=True)
ROUNDED = maybe_cast(NORMALISED, Anything("rounding"))
SPELLED_OUT = maybe_cast(OneOf(ROUNDED * OneOf(SHIFTED, WEIGHT), NORMALISED))


@register_pass(Stage.PATTERN_MATCHER)
def match_rmsnorm_pattern(job: Job) -> None:
    """Recognise RMSNorm, with casts in any of the usual places.

    x * rsqrt(mean(x ** 2) + eps) * weight        ->  rms_norm(x, Norm(weight, eps, ...))
    x * rsqrt(mean(x ** 2) + eps) * (1 + weight)  ->  the same, with an offset of 1
    """
    job.rewrite(SPELLED_OUT, from_arithmetic)
    job.rewrite(Call(aten.rms_norm.default, ...), from_aten)


def from_arithmetic(
    edit: Editor,
    root: Node,
    x: Node,
    variance: Node,
    eps: float,
    weight: Node | None = None,
    offset: float = 0.0,
    shifted: Node | None = None,
    rounding: torch.dtype = torch.float32,
) -> Node:
    if value(variance).dtype != torch.float32:
        raise Decline(f"the mean square is taken in {value(variance).dtype}, not float32")
    if shifted is not None and value(shifted).dtype != torch.float32:
        raise Decline(f"the weight's offset is added in {value(shifted).dtype}, not float32")
    if weight is not None and value(weight).shape != value(x).shape[-1:]:
        raise Decline("the weight does not have one value for each column")
    return edit.call(rms_norm, x, Norm(weight, eps, float(offset), rounding, value(root).dtype))


def from_aten(edit: Editor, root: Node) -> Node:
    x, shape, weight, eps = arguments(root).values()
    if len(shape) != 1 or eps is None or (weight is not None and weight.op != "get_attr"):
        raise Decline("it needs one normalised dimension, an explicit eps and a stored weight")
    return edit.call(rms_norm, x, Norm(weight, eps, 0.0, torch.float32, value(root).dtype))
