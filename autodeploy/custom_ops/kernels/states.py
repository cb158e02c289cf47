"""What the kernels that keep a state for each request share."""

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.step import Step


def step_arguments(step: Step) -> tuple[Tensor, Tensor, Tensor | None]:
    return step.device.query_starts, step.device.lengths, step.slots


def new_output(like: Tensor, step: Step, pdl: bool) -> tuple[Tensor, bool]:
    """The result, and whether its kernel may still be chained.

    No program owns the tokens after the last sequence, so a foreign kernel zeroes them.
    """
    if step.shape.padded:
        return like.new_zeros(like.shape), False
    return like.new_empty(like.shape), pdl


@triton.jit
def locate(query_starts, lengths, slots, sequence):
    """A sequence's first token in the step, its token count and slot, and if it has a past."""
    first = tl.load(query_starts + sequence)
    count = (tl.load(query_starts + sequence + 1) - first).to(tl.int32)
    return first, count, tl.load(slots + sequence), tl.load(lengths + sequence) > count
