import torch
from torch.fx import Node

from autodeploy.custom_ops import Rotation, rope
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import static_shape, token_axis, value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.patterns import (
    Anything,
    Call,
    Capture,
    OneOf,
    Pattern,
    Scalar,
    columns,
    maybe_cast,
)

aten = torch.ops.aten

X = maybe_cast(Capture("x"), torch.float32)
COS, SIN = Capture("cos"), Capture("sin")
HALF, ROTARY = Scalar("half"), Scalar("rotary")


def rotated(x: Pattern) -> Pattern:
    first, second = columns(x, 0, HALF), columns(x, HALF, ROTARY)
    halves = Call(aten.cat.default, [-second, first], -1)
    pairs = Call(aten.stack.default, [-columns(x, 1, ROTARY, 2), columns(x, 0, ROTARY, 2)], -1)
    partners = OneOf(halves, Call(aten.reshape.default, pairs, Anything(), name="interleaved"))
    by_halves = [first * COS - second * SIN, second * COS + first * SIN]
    return maybe_cast(
        OneOf(x * COS + partners * SIN, Call(aten.cat.default, by_halves, -1, name="by_halves"))
    )


PARTIAL = Call(
    aten.cat.default, [rotated(columns(X, 0, ROTARY)), columns(X, ROTARY, Scalar("width"))], -1
)


@register_pass(Stage.PATTERN_MATCHER)
def match_rope_pattern(job: Job) -> None:
    """Recognise rotary embeddings: by halves or interleaved, on a whole head or its first part.

    x * cos + cat(-x[half:], x[:half]) * sin  ->  rope(x, Rotation(cos, sin, interleaved=False))
    """
    job.rewrite(OneOf(maybe_cast(PARTIAL), rotated(X)), to_rope)


def to_rope(
    edit: Editor,
    root: Node,
    x: Node,
    cos: Node,
    sin: Node,
    rotary: int,
    half: int | None = None,
    width: int | None = None,
    interleaved: Node | None = None,
    by_halves: Node | None = None,
) -> Node:
    shape, axis = static_shape(value(x)), token_axis(value(x))
    if len(shape) != 4 or shape[0] != 1 or axis not in (1, 2):
        raise Decline(f"the input's shape {shape} is not heads of tokens")
    if half not in (None, rotary / 2) or shape[-1] != (width or rotary):
        raise Decline("the rotated parts are not the two halves of the start of a head")
    factor_shape = [-1 if dim == axis else 1 for dim in range(3)] + [half if by_halves else rotary]
    if static_shape(value(root)) != shape or any(
        static_shape(value(factor)) != factor_shape for factor in (cos, sin)
    ):
        raise Decline("cos and sin are not one row for each token, shared by all heads")

    def per_token(factor: Node) -> Node:
        rows = edit.reshape(factor, [1, -1, value(factor).shape[-1]])
        return edit.call(aten.cat.default, [rows, rows], -1) if by_halves else rows

    def swap_heads_and_tokens(heads: Node) -> Node:
        return heads if axis == 1 else edit.call(aten.transpose.int, heads, 1, 2)

    dtype = value(root).dtype
    x = swap_heads_and_tokens(edit.cast(x, torch.promote_types(value(x).dtype, dtype)))
    rotation = Rotation(per_token(cos), per_token(sin), interleaved is not None)  # type: ignore[arg-type]
    return edit.cast(swap_heads_and_tokens(edit.call(rope, x, rotation)), dtype)
