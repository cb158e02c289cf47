"""One token times a matrix. A program holds a few weight rows in registers."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.epilogue import epilogue
from autodeploy.custom_ops.kernels.layout import blocks, power_of_two
from autodeploy.custom_ops.kernels.norm import inverse_rms, load_scale, norm_arguments
from autodeploy.custom_ops.rms_norm import Norm


@triton.jit
def load_weights(weight, rows, columns, N: tl.constexpr, K: tl.constexpr):
    """A tile of an [N, K] weight. Each is read once, so it should not displace anything in L2."""
    pointers = weight + rows.to(tl.int64) * K + columns
    return tl.load(pointers, (rows < N) & (columns < K), other=0.0, eviction_policy="evict_first")


@triton.jit
def row_products(
    x, addend, total, residual, norm_weight, weight, rows,
    N: tl.constexpr, K: tl.constexpr, EPS: tl.constexpr, OFFSET: tl.constexpr,
    GATED: tl.constexpr, BLOCK_K: tl.constexpr, WAIT: tl.constexpr,
):  # fmt: skip
    """`norm(x + addend)` times these rows, times the rows N further on, and their residuals.

    With WAIT, it waits for the previous kernel once its first weights are on their way.
    """
    y = tl.zeros(rows.shape, tl.float32)
    up = tl.zeros(rows.shape, tl.float32)
    carried = tl.zeros(rows.shape, tl.float32)
    squares = 0.0
    for start in tl.static_range(0, K, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        mask = columns < K
        tile = load_weights(weight, rows[:, None], columns[None, :], N, K)
        if GATED:
            up_tile = load_weights(weight, rows[:, None] + N, columns[None, :], 2 * N, K)
        scale = load_scale(norm_weight, columns, mask, OFFSET)
        if start == 0:
            wait_for_previous(WAIT)
            if residual is not None:
                carried = tl.load(residual + rows, rows < N).to(tl.float32)
        values = tl.load(x + columns, mask, other=0.0).to(tl.float32)
        if addend is not None:
            values += tl.load(addend + columns, mask, other=0.0).to(tl.float32)
            tl.store(total + columns, values, mask & (tl.program_id(0) == 0))
        if EPS is not None:
            squares += tl.sum(values * values)
            values *= scale
        y += tl.sum(tile.to(tl.float32) * values[None, :], 1)
        if GATED:
            up += tl.sum(up_tile.to(tl.float32) * values[None, :], 1)
    if EPS is not None:  # the norm's factor is one number, so it can follow the product
        y *= inverse_rms(squares, K, EPS)
        up *= inverse_rms(squares, K, EPS)
    return y, up, carried


@triton.jit
def gemv_kernel(
    x, addend, total, weight, bias, residual, out,
    norm_weight, EPS: tl.constexpr, OFFSET: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    release_next(PDL)
    y, up, carried = row_products(
        x, addend, total, residual, norm_weight, weight, rows,
        N, K, EPS, OFFSET, GATED, BLOCK_K, PDL,
    )  # fmt: skip
    y = epilogue(y, up, bias, rows, N, ACTIVATION, GATED)
    if residual is not None:
        y += carried
    tl.store(out + rows, y, rows < N)


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


def gemv_tile(k: int, gated: bool) -> Tile:
    columns = min(power_of_two(k), 16384)
    rows = max(1, 4096 // (columns * (2 if gated else 1)))
    return Tile(rows, columns, max(4, columns // 2048))


def gemv(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    total: Tensor | None = None,
    norm: Norm | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    pdl: bool = False,
) -> Tensor:
    """`linear` into `out` and `total`. It is gated if `weight` has twice as many rows as `out`."""
    n, k = out.shape[-1], x.shape[-1]
    gated = n < len(weight)
    tile = gemv_tile(k, gated)
    gemv_kernel[(blocks(n, tile.rows),)](
        x.contiguous(), addend, total, weight, bias, residual, out, *norm_arguments(norm),
        n, k, activation, gated, tile.rows, tile.columns, num_warps=tile.warps, **chained(pdl),
    )  # fmt: skip
    return out
