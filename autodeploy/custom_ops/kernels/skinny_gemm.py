"""A few tokens times a matrix, on tensor cores."""

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.epilogue import epilogue
from autodeploy.custom_ops.kernels.gemv import load_weights
from autodeploy.custom_ops.kernels.layout import blocks

SKINNY_TOKENS = 16  # with more, cuBLAS is as fast or faster


@triton.jit(do_not_specialize=["token_count"])
def skinny_kernel(
    x, weight, bias, residual, out, token_count, x_stride,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """The weight is the left operand, since tensor cores want that side tall.

    A short tile would leave most warps idle, so with SLICES each warp takes part of its depth.
    """
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    tokens = tl.arange(0, BLOCK_M)[None, :]
    if SLICES == 1:
        y = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        across, down = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K)[:, None]
    else:
        y = tl.zeros([SLICES, BLOCK_N, BLOCK_M], tl.float32)
        firsts = tl.arange(0, SLICES)[:, None, None] * (BLOCK_K // SLICES)
        across = firsts + tl.arange(0, BLOCK_K // SLICES)[None, None, :]
        down = firsts + tl.arange(0, BLOCK_K // SLICES)[None, :, None]
    up = y
    wait_for_previous(PDL)
    for start in range(0, K, BLOCK_K):
        mask = (tokens < token_count) & (start + down < K)
        values = tl.load(x + tokens * x_stride + start + down, mask, other=0.0)
        y = tl.dot(load_weights(weight, rows, start + across, N, K), values, y)
        if GATED:
            up = tl.dot(load_weights(weight, rows + N, start + across, 2 * N, K), values, up)
    release_next(PDL)  # any earlier, and the next kernel's programs crowd onto the few free SMs
    if SLICES > 1:
        y, up = tl.sum(y, 0), tl.sum(up, 0)
    y = epilogue(y, up, bias, rows, N, ACTIVATION, GATED)
    mask = (tokens < token_count) & (rows < N)
    if residual is not None:
        y += tl.load(residual + tokens * N + rows, mask).to(tl.float32)
    tl.store(out + tokens * N + rows, y, mask)


def skinny_tile(n: int, k: int, gated: bool) -> tuple[int, int, int, int]:
    """Rows, depth and slices of a tile, and pipeline stages."""
    stages = 3 if gated else 4
    if n >= 2048 and (gated or n > k):
        return 64, 128, 1, stages
    return 16, 256, 4, stages


def skinny_gemm(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    pdl: bool,
) -> Tensor:
    (tokens, k), n = x.shape, out.shape[-1]
    gated = n < len(weight)
    *tile, stages = skinny_tile(n, k, gated)
    skinny_kernel[(blocks(n, tile[0]),)](
        x, weight, bias, residual, out, tokens, x.stride(0),
        n, k, activation, gated, SKINNY_TOKENS, *tile,
        num_stages=stages, **chained(pdl),
    )  # fmt: skip
    return out
