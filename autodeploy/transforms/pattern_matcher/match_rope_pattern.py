import torch
from torch.fx import Node

from autodeploy.custom_ops import Rotation, rope
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import static_shape, token_axis, value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.patterns import (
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
    even, odd = columns(x, 0, ROTARY, 2), columns(x, 1, ROTARY, 2)
    swapped_halves = Call(aten.cat.default, [-second, first], -1)
    swapped_pairs = Call(aten.reshape.default, Call(aten.stack.default, [-odd, even], -1), ...)
    numbers = Call(aten.view_as_complex.default, Call(aten.reshape.default, x, ...))
    product = Call(aten.view_as_real.default, numbers * Capture("turns"))

    def joined(a: Pattern, b: Pattern, name: str) -> Pattern:
        return Call(aten.cat.default, [a * COS - b * SIN, b * COS + a * SIN], -1, name=name)

    return maybe_cast(
        OneOf(
            x * COS + swapped_halves * SIN,
            Call(aten.add.Tensor, x * COS, swapped_pairs * SIN, name="pairs"),
            joined(first, second, "from_halves"),
            joined(even, odd, "from_pairs"),
            Call(aten.reshape.default, product, ...),
        )
    )


PARTIAL = Call(
    aten.cat.default, [rotated(columns(X, 0, ROTARY)), columns(X, ROTARY, Scalar("width"))], -1
)


@register_pass(Stage.PATTERN_MATCHER)
def match_rope_pattern(job: Job) -> None:
    """Recognise rotary embeddings, on a whole head or its first part.

    x * cos + cat(-x[half:], x[:half]) * sin  ->  rope(x, Rotation(cos, sin, interleaved=False))

    Pairs may also be neighbours or complex numbers, and the factors may hold each value once.
    """
    job.rewrite(OneOf(maybe_cast(PARTIAL), rotated(X)), to_rope)


def to_rope(
    edit: Editor,
    root: Node,
    x: Node,
    cos: Node | None = None,
    sin: Node | None = None,
    turns: Node | None = None,
    rotary: int | None = None,
    half: int | None = None,
    width: int | None = None,
    pairs: Node | None = None,
    from_halves: Node | None = None,
    from_pairs: Node | None = None,
) -> Node:
    if turns and not width:  # the reshape into pairs may have absorbed one into heads
        x = edit.reshape(x, static_shape(value(root)))
    shape, axis = static_shape(value(x)), token_axis(value(x))
    rotary = rotary or shape[-1]
    if len(shape) != 4 or shape[0] != 1 or axis not in (1, 2):
        raise Decline(f"the input's shape {shape} is not heads of tokens")
    if half not in (None, rotary / 2) or shape[-1] != (width or rotary) or (from_pairs and width):
        raise Decline("the rotated parts are not the two halves of the start of a head")
    once = from_halves or from_pairs or turns  # whether a factor holds each pair's value once
    factor_shape = [-1 if dim == axis else 1 for dim in range(3)] + [rotary // (2 if once else 1)]
    factors = [factor for factor in (cos, sin, turns) if factor]
    if static_shape(value(root)) != shape or any(
        static_shape(value(factor)) != factor_shape for factor in factors
    ):
        raise Decline("cos and sin are not one row for each token, shared by all heads")

    interleaved = bool(pairs or from_pairs or turns)
    factors = [edit.reshape(factor, [1, -1, factor_shape[-1]]) for factor in factors]
    if turns:
        factors = [edit.call(part, factors[0]) for part in (aten.real.default, aten.imag.default)]
    if once:
        twice = (edit.call(aten.stack.default, [f, f], -1 if interleaved else -2) for f in factors)
        factors = [edit.reshape(factor, [1, -1, rotary]) for factor in twice]

    def swap_heads_and_tokens(heads: Node) -> Node:
        return heads if axis == 1 else edit.call(aten.transpose.int, heads, 1, 2)

    dtype = value(root).dtype
    x = swap_heads_and_tokens(edit.cast(x, torch.promote_types(value(x).dtype, dtype)))
    turned = edit.call(rope, x, Rotation(*factors, interleaved))  # type: ignore[arg-type, call-arg]
    if from_pairs:  # which also moves the even values before the odd
        parts = [edit.call(aten.slice.Tensor, turned, -1, start, rotary, 2) for start in range(2)]
        turned = edit.call(aten.cat.default, parts, -1)
    return edit.cast(swap_heads_and_tokens(turned), dtype)
