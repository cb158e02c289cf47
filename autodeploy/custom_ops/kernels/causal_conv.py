"""`causal_conv`, for any mix of decodes and prefills."""

import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.activation import activate
from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import as_rows, blocks, power_of_two
from autodeploy.custom_ops.kernels.segments import find_block
from autodeploy.custom_ops.kernels.states import locate, new_output, step_arguments
from autodeploy.custom_ops.step import Step


@kernel("sequence_count")
def conv_kernel(
    x, weight, bias, out, state, query_starts, lengths, slots, sequence_count, x_stride,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, DILATION: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr, SEQUENCES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Only a sequence's first block of tokens reaches into the state, so it also updates it."""
    HISTORY: tl.constexpr = (WIDTH - 1) * DILATION
    release_next(PDL)
    if BLOCK_TOKENS == 1:
        sequence, offset = tl.program_id(0), 0
    else:
        sequence, offset = find_block(
            query_starts, sequence_count, tl.program_id(0), 1, 1, BLOCK_TOKENS, SEQUENCES
        )
    if sequence >= sequence_count:
        wait_for_previous(PDL)
        return

    first, count, slot, continues = locate(query_starts, lengths, slots, sequence)
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    real = channels < CHANNELS
    now = x + first * x_stride + channels  # both are indexed from the sequence's first new token
    past = state + (slot + 1) * (HISTORY * CHANNELS) + channels
    tokens, taps = offset + tl.arange(0, BLOCK_TOKENS)[:, None], tl.arange(0, BLOCK_WIDTH)[:, None]
    sources = (tokens[:, :, None] - HISTORY + taps[None] * DILATION).to(tl.int64)
    wanted = (tokens[:, :, None] < count) & (taps[None] < WIDTH) & real[None]
    ages = tl.arange(0, BLOCK_HISTORY)[:, None] - HISTORY
    latest, kept = (count + ages).to(tl.int64), (ages < 0) & real & (offset == 0)

    weights = tl.load(weight + channels * WIDTH + taps, real & (taps < WIDTH), other=0.0)
    y = tl.zeros([BLOCK_TOKENS, BLOCK_CHANNELS], tl.float32)
    if bias is not None:
        y += tl.load(bias + channels, real, other=0.0).to(tl.float32)
    old = tl.load(past[None] + sources * CHANNELS, wanted & (sources < 0) & continues, other=0.0)
    shifted = tl.load(past + latest * CHANNELS, kept & (latest < 0) & continues, other=0.0)
    wait_for_previous(PDL)

    new = tl.load(now[None] + sources * x_stride, wanted & (sources >= 0), other=0.0)
    appended = tl.load(now + latest * x_stride, kept & (latest >= 0), other=0.0)
    y += tl.sum(tl.where(sources < 0, old, new).to(tl.float32) * weights[None].to(tl.float32), 1)
    pointers = out + (first + tokens) * CHANNELS + channels
    tl.store(pointers, activate(y, ACTIVATION), (tokens < count) & real)
    tl.debug_barrier()  # other threads read what this one is about to overwrite
    tl.store(past + ages * CHANNELS, tl.where(latest < 0, shifted, appended), kept)


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, dilation: int,
    state: Tensor, step: Step, pdl: bool = False,
) -> Tensor:  # fmt: skip
    out, pdl = new_output(x, step, pdl)
    x, shape, (channels, width) = as_rows(x), step.shape, weight.shape
    history = power_of_two(max(1, state.shape[1]))
    tokens, block = (max(16, history), 64) if shape.prefills else (1, 256)
    programs = shape.sequences + (shape.tokens // tokens if shape.prefills else 0)
    conv_kernel[(programs, blocks(channels, block))](
        x, weight.contiguous(), None if bias is None else bias.contiguous(), out, state,
        *step_arguments(step), shape.sequences, x.stride(0), channels, width, dilation, activation,
        tokens, block, power_of_two(width), history, power_of_two(len(state) - 1), **chained(pdl),
    )  # fmt: skip
    return out
