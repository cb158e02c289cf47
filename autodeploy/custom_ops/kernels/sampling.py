"""`pick_tokens`: the best of each block of the vocabulary, then the best of those."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.layout import blocks, power_of_two, unit_stride
from autodeploy.custom_ops.pick_tokens import Draw

BLOCK = 2048


@triton.jit
def gumbel_noise(seed, offsets):
    # -log(1 - u) rather than -log(u): floats are dense near zero, where the winners come from.
    u = tl.maximum(tl.rand(seed, offsets), 1e-10)
    return -tl.log(tl.where(u < 1e-3, u + 0.5 * u * u, -tl.log(1 - u)))


@triton.jit
def block_best_kernel(
    logits, temperatures, floors, seeds, scores, tokens, stride, temperature_stride,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * stride + columns, columns < VOCAB, other=float("-inf"))
    x = x.to(tl.float32)
    x = tl.where(x == x, x, float("inf"))  # a NaN wins, and so fails the row
    if floors is not None:
        x = tl.where(x < tl.load(floors + row), float("-inf"), x)
    if temperatures is not None:
        temperature = tl.load(temperatures + row * temperature_stride)
        x += temperature * gumbel_noise(tl.load(seeds + row), columns)
    best, index = tl.max(x, 0, return_indices=True)
    tl.store(scores + row * tl.num_programs(1) + block, best)
    tl.store(tokens + row * tl.num_programs(1) + block, block * BLOCK + index)


@triton.jit
def row_best_kernel(scores, tokens, out, BLOCKS: tl.constexpr, PADDED: tl.constexpr):
    row, index = tl.program_id(0), tl.arange(0, PADDED)
    x = tl.load(scores + row * BLOCKS + index, index < BLOCKS, other=float("-inf"))
    best, block = tl.max(x, 0, return_indices=True)
    tl.store(out + 2 * row, tl.load(tokens + row * BLOCKS + block))
    tl.store(out + 2 * row + 1, tl.abs(best) < float("inf"))


def pick_tokens(logits: Tensor, draw: Draw | None, out: Tensor) -> None:
    logits = unit_stride(logits)
    rows, vocab = logits.shape
    grid = rows, blocks(vocab, BLOCK)
    scores = logits.new_empty(grid, dtype=torch.float32)
    tokens = logits.new_empty(grid, dtype=torch.int32)
    block_best_kernel[grid](
        logits, *(draw or (None, None, None)), scores, tokens,
        logits.stride(0), draw.temperatures.stride(0) if draw else 0, vocab, BLOCK,
    )  # fmt: skip
    row_best_kernel[(rows,)](scores, tokens, out, grid[1], power_of_two(grid[1]), num_warps=1)
