"""Tokens times a matrix on tensor cores: a few tokens, or a format that cuBLAS cannot read."""

import torch
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import (
    chained,
    release_next,
    spread_lanes,
    wait_for_previous,
)
from autodeploy.custom_ops.kernels.epilogue import epilogue
from autodeploy.custom_ops.kernels.gemm_tiles import gemm_tile
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import blocks
from autodeploy.custom_ops.kernels.products import add_tile, finish_tiles
from autodeploy.custom_ops.kernels.strips import kernel_weights, prefetch_strip
from autodeploy.custom_ops.kernels.sums import sum_parts
from autodeploy.formats import Matrix, bits_per_weight

AHEAD_BYTES = 3 << 20  # of weights, asked for while the previous kernel ends. More only delay it


@kernel("token_count")
def gemm_kernel(
    x, x_scales, weights, bias, residual, out, token_count, x_stride,
    EARLY: tl.constexpr, AHEAD: tl.constexpr, COLUMNS: tl.constexpr, SCALES: tl.constexpr,
    N: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    SLICES: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The weight is the left operand, since tensor cores want that side tall.

    A short tile would leave most warps idle, so with SLICES each warp takes part of its depth.
    With SPLITS, programs share the depth too, and `out` is [tokens, SPLITS, N].
    """
    WIDTH: tl.constexpr = BLOCK_K // SLICES
    SPAN: tl.constexpr = (COLUMNS + SPLITS * BLOCK_K - 1) // (SPLITS * BLOCK_K) * BLOCK_K
    WHOLE: tl.constexpr = weights.K == SPLITS * SPAN
    ONCE: tl.constexpr = BLOCK_M == 16  # with more tokens, several programs may read a tile
    rows = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    split = tl.program_id(2) if SPLITS > 1 else 0
    if SLICES == 1:
        y, firsts = tl.zeros([BLOCK_N, BLOCK_M], tl.float32), split * SPAN
    else:
        y = tl.zeros([SLICES, BLOCK_N, BLOCK_M], tl.float32)
        firsts = split * SPAN + tl.arange(0, SLICES)[:, None, None] * WIDTH
    down = firsts + tl.arange(0, WIDTH)[:, None]
    up, present = y, tokens < token_count
    inputs, exists = x + tokens * x_stride + down, (rows < N) | (N % BLOCK_N == 0)
    if x_scales is not None:
        x_scales += tl.where(present, tokens, 0) * SCALES
    if PDL and AHEAD and tl.program_id(0) == 0:
        lanes = spread_lanes()
        row = tl.program_id(1) * BLOCK_N + lanes % BLOCK_N
        wanted = (lanes < (2 if GATED else 1) * BLOCK_N) & (row < N)
        prefetch_strip(weights, row + lanes // BLOCK_N * N, wanted, split * SPAN, AHEAD)
    wait_for_previous(PDL)
    release_next(PDL and EARLY)
    for start in tl.range(0, SPAN, BLOCK_K, num_stages=STAGES):
        values = tl.load(inputs + start, present & ((down < COLUMNS - start) | WHOLE), other=0)
        at = start + firsts
        valid = exists & ((at < weights.K) | WHOLE)
        y = add_tile(y, weights, rows, valid, at, values, x_scales, WIDTH, True, ONCE)
        if GATED:
            up = add_tile(up, weights, rows + N, valid, at, values, x_scales, WIDTH, True, ONCE)
    release_next(PDL and not EARLY)
    if SLICES > 1:
        y, up = tl.sum(y, 0), tl.sum(up, 0)
    y = finish_tiles(y, weights, rows, exists, x_scales)
    if GATED:
        up = finish_tiles(up, weights, rows + N, exists, x_scales)
    if split == 0:
        y = epilogue(y, up, bias, rows, N, ACTIVATION, GATED)
    mask = present & exists
    if residual is not None:
        y += tl.load(residual + tokens * N + rows, mask).to(tl.float32)
    tl.store(out + (tokens * SPLITS + split) * N + rows, y, mask)


def gemm(
    x: Tensor,
    x_scales: Tensor | None,
    weight: Matrix,
    out: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    pdl: bool = False,
) -> Tensor:
    """It is gated if `weight` has twice as many rows as `out`. `x_scales` come from narrow.py."""
    (tokens, k), n, bits = x.shape, out.shape[-1], bits_per_weight(weight)
    gated = n < weight.shape[0]
    tile = gemm_tile(tokens, n, k, gated, bits, x.dtype == torch.uint8)
    splits = tile.splits if activation is None else 1
    parts = out if splits == 1 else out.new_empty((tokens * splits, n), dtype=torch.float32)
    ahead = min(k // splits, 8 * AHEAD_BYTES // (bits * weight.shape[0] * splits))
    gemm_kernel[(blocks(tokens, tile.tokens), blocks(n, tile.rows), splits)](
        x, x_scales, kernel_weights(weight), bias, residual if splits == 1 else None, parts,
        tokens, x.stride(0), tile.early, ahead, k, 0 if x_scales is None else x_scales.shape[1],
        n, activation, gated, *tile[:4], tile.slices, splits, num_warps=tile.warps, **chained(pdl),
    )  # fmt: skip
    return out if splits == 1 else sum_parts(parts, residual, out, pdl)
