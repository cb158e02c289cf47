"""Tokens times a matrix on tensor cores: a few tokens, or a format that cuBLAS cannot read."""

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.epilogue import epilogue
from autodeploy.custom_ops.kernels.layout import blocks, power_of_two
from autodeploy.custom_ops.kernels.products import FP8_DEPTH, add_tile, finish_tiles
from autodeploy.custom_ops.kernels.strips import kernel_weights
from autodeploy.formats import Matrix, bits_per_weight

SKINNY_TOKENS = 16  # the fewest that a tile holds


@triton.jit(do_not_specialize=["token_count"])
def gemm_kernel(
    x, x_scales, weights, bias, residual, out, token_count, x_stride, SCALES: tl.constexpr,
    N: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr,
    STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The weight is the left operand, since tensor cores want that side tall.

    A short tile would leave most warps idle, so with SLICES each warp takes part of its depth.
    """
    K: tl.constexpr = weights.K
    WIDTH: tl.constexpr = BLOCK_K // SLICES
    ONCE: tl.constexpr = BLOCK_M == 16  # with more tokens, several programs may read a tile
    rows = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    if SLICES == 1:
        y, firsts = tl.zeros([BLOCK_N, BLOCK_M], tl.float32), 0
    else:
        y = tl.zeros([SLICES, BLOCK_N, BLOCK_M], tl.float32)
        firsts = tl.arange(0, SLICES)[:, None, None] * WIDTH
    down = firsts + tl.arange(0, WIDTH)[:, None]
    up, present = y, tokens < token_count
    inputs, exists = x + tokens * x_stride + down, rows < N
    if x_scales is not None:
        x_scales += tl.where(present, tokens, 0) * SCALES
    wait_for_previous(PDL)
    for start in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        values = tl.load(inputs + start, present & (down < K - start), other=0)
        at = start + firsts
        y = add_tile(y, weights, rows, exists, at, values, x_scales, WIDTH, True, ONCE)
        if GATED:
            up = add_tile(up, weights, rows + N, exists, at, values, x_scales, WIDTH, True, ONCE)
    release_next(PDL)  # any earlier, and the next kernel's programs crowd onto the few free SMs
    if SLICES > 1:
        y, up = tl.sum(y, 0), tl.sum(up, 0)
    y = finish_tiles(y, weights, rows, exists, x_scales)
    if GATED:
        up = finish_tiles(up, weights, rows + N, exists, x_scales)
    y = epilogue(y, up, bias, rows, N, ACTIVATION, GATED)
    mask = present & exists
    if residual is not None:
        y += tl.load(residual + tokens * N + rows, mask).to(tl.float32)
    tl.store(out + tokens * N + rows, y, mask)


def gemm_tile(
    tokens: int, n: int, k: int, gated: bool, bits: int, fp8_inputs: bool
) -> tuple[int, ...]:
    """Tokens, rows, depth and slices of a tile, then warps and pipeline stages."""
    block, stages = min(power_of_two(tokens), 64), 3 if gated else 4
    if fp8_inputs:
        return block, 64, FP8_DEPTH, 1, 4, stages
    if tokens > SKINNY_TOKENS:
        return (block, 64, 128, 1, 4, 3) if gated or tokens > 64 else (32, 32, 256, 4, 4, 3)
    if n >= 2048 and (gated or (n > k and bits == 16)):
        return SKINNY_TOKENS, *((32, 256, 1, 2, 4) if bits == 4 else (64, 128, 1, 4, stages))
    return SKINNY_TOKENS, 16, 256 if bits == 16 else 512, 4, 4, stages


def gemm(
    x: Tensor,
    x_scales: Tensor | None,
    weight: Matrix,
    out: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    pdl: bool,
) -> Tensor:
    """It is gated if `weight` has twice as many rows as `out`. With `x_scales`, `x` is FP8."""
    (tokens, k), n = x.shape, out.shape[-1]
    gated = n < weight.shape[0]
    *tile, warps, stages = gemm_tile(
        tokens, n, k, gated, bits_per_weight(weight), x_scales is not None
    )
    gemm_kernel[(blocks(tokens, tile[0]), blocks(n, tile[1]))](
        x, x_scales, kernel_weights(weight), bias, residual, out, tokens, x.stride(0),
        0 if x_scales is None else x_scales.shape[1], n, activation, gated, *tile, stages,
        num_warps=warps, **chained(pdl),
    )  # fmt: skip
    return out
