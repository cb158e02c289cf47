"""`pick_tokens` without a sort: find each row's best token, then draw for those that sample."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.lanes import lane_masses, lanes_of, load_logits, weigh
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import blocks, power_of_two, unit_stride
from autodeploy.custom_ops.kernels.top_k import kth_largest
from autodeploy.custom_ops.pick_tokens import Draw

BLOCK = 2048


@kernel()
def block_best_kernel(logits, scores, tokens, stride, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    x = load_logits(logits + row * stride, block * BLOCK + tl.arange(0, BLOCK), VOCAB)
    x = tl.where(x == x, x, float("inf"))  # a NaN wins, and so fails the row
    best, index = tl.max(x, 0, return_indices=True)
    tl.store(scores + row * tl.num_programs(1) + block, best)
    tl.store(tokens + row * tl.num_programs(1) + block, block * BLOCK + index)


@kernel()
def row_best_kernel(scores, tokens, out, BLOCKS: tl.constexpr, PADDED: tl.constexpr):
    row, index = tl.program_id(0), tl.arange(0, PADDED)
    x = tl.load(scores + row * BLOCKS + index, index < BLOCKS, other=float("-inf"))
    best, block = tl.max(x, 0, return_indices=True)
    tl.store(out + 2 * row, tl.load(tokens + row * BLOCKS + block))
    tl.store(out + 2 * row + 1, tl.abs(best) < float("inf"))


@triton.jit
def choose(weights, seed, offset, SIZE: tl.constexpr):
    """An index, in proportion to its weight: the largest of `weight / exponential noise`.

    Unlike a search in cumulative sums, it seldom changes when the weights are rounded otherwise.
    """
    # -log(1 - u) rather than -log(u): floats are dense near zero, where the winners come from.
    u = tl.maximum(tl.rand(seed, offset + tl.arange(0, SIZE)), 1e-10)
    return tl.argmax(weights / tl.where(u < 1e-3, u + 0.5 * u * u, -tl.log(1 - u)), 0)


@kernel()
def draw_kernel(
    logits, filters, seeds, out, stride,
    VOCAB: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Replace the best token in `out` with a draw: first of a lane, then of a token in it.

    Top-p is met by rejection. A token is outside the nucleus if the likelier ones fill it, and
    then the next draw is among those alone, which still include the whole nucleus.
    """
    index = tl.program_id(0).to(tl.int64)
    row, filters, out = logits + index * stride, filters + 4 * index, out + 2 * index
    temperature, top_k = tl.load(filters), tl.load(filters + 1).to(tl.int32)
    top_p, min_p, seed = tl.load(filters + 2), tl.load(filters + 3), tl.load(seeds + index)
    if (temperature > 0) & (tl.load(out + 1) != 0):
        token, temperature = tl.load(out).to(tl.int32), tl.maximum(temperature, 1e-30)
        top = load_logits(row, token, VOCAB)
        floor = tl.full([], float("-inf"), tl.float32)
        above = floor
        if top_k > 0:
            floor = kth_largest(row, top_k, VOCAB, LANES)
        masses = lane_masses(row, top, temperature, floor, above, VOCAB, LANES)
        nucleus = tl.maximum(top_p * tl.sum(masses, 0), 0.5)  # the best token weighs 1
        if min_p > 0:
            floor = tl.maximum(floor, tl.minimum(top + temperature * tl.log(min_p), top))
            masses = lane_masses(row, top, temperature, floor, above, VOCAB, LANES)
        offset, likelier = 0, nucleus
        while likelier >= nucleus:
            lane = choose(masses, seed, offset, LANES)
            x = load_logits(row, lane + tl.arange(0, DEPTH) * LANES, VOCAB)
            weights = weigh(x, top, temperature, floor, above)
            token = lane + choose(weights, seed, offset + LANES, DEPTH) * LANES
            offset, likelier = offset + LANES + DEPTH, 0.0
            if top_p < 1:
                above = load_logits(row, token, VOCAB)
                masses = lane_masses(row, top, temperature, floor, above, VOCAB, LANES)
                likelier = tl.sum(masses, 0)
        tl.store(out, token)


def pick_tokens(logits: Tensor, draw: Draw | None, out: Tensor) -> None:
    logits = unit_stride(logits)
    rows, vocab = logits.shape
    grid = rows, blocks(vocab, BLOCK)
    scores = logits.new_empty(grid, dtype=torch.float32)
    tokens = logits.new_empty(grid, dtype=torch.int32)
    block_best_kernel[grid](logits, scores, tokens, logits.stride(0), vocab, BLOCK)
    row_best_kernel[(rows,)](scores, tokens, out, grid[1], power_of_two(grid[1]), num_warps=1)
    if draw is not None:
        draw_kernel[(rows,)](logits, *draw, out, logits.stride(0), **lanes_of(vocab))
