"""One token times a matrix. A program holds a few weight rows in registers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.epilogue import epilogue
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import blocks, power_of_two
from autodeploy.custom_ops.kernels.norm import inverse_rms, load_scale, norm_arguments
from autodeploy.custom_ops.kernels.products import load_vector_strip, times_vector
from autodeploy.custom_ops.kernels.strips import kernel_weights
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.formats import Matrix, bits_per_weight


@triton.jit
def row_products(
    x, addend, total, residual, norm_weight, weights, first_row, rows,
    N: tl.constexpr, EPS: tl.constexpr, OFFSET: tl.constexpr,
    GATED: tl.constexpr, BLOCK_K: tl.constexpr, WAIT: tl.constexpr,
):  # fmt: skip
    """`norm(x + addend)` times these rows, times the rows N further on, and their residuals.

    With WAIT, it waits for the previous kernel once its first weights are on their way.
    """
    K: tl.constexpr = weights.K
    EXACT: tl.constexpr = x.dtype.element_ty == tl.float32
    y = tl.zeros(rows.shape, tl.float32)
    up = tl.zeros(rows.shape, tl.float32)
    carried = tl.zeros(rows.shape, tl.float32)
    squares = 0.0
    at, valid = first_row + rows[:, None], rows[:, None] < N
    for start in tl.static_range(0, K, BLOCK_K):
        strip, columns = load_vector_strip(weights, at, valid, start, None, BLOCK_K)
        if GATED:
            up_strip, _ = load_vector_strip(weights, at + N, valid, start, None, BLOCK_K)
        mask = columns < K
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
        y += times_vector(strip, values, weights.FORMAT, EXACT)
        if GATED:
            up += times_vector(up_strip, values, weights.FORMAT, EXACT)
    if EPS is not None:  # the norm's factor is one number, so it can follow the product
        y *= inverse_rms(squares, K, EPS)
        up *= inverse_rms(squares, K, EPS)
    return y, up, carried


@kernel()
def gemv_kernel(
    x, addend, total, weights, bias, residual, out,
    norm_weight, EPS: tl.constexpr, OFFSET: tl.constexpr,
    N: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    release_next(PDL)
    y, up, carried = row_products(
        x, addend, total, residual, norm_weight, weights, 0, rows,
        N, EPS, OFFSET, GATED, BLOCK_K, PDL,
    )  # fmt: skip
    y = epilogue(y, up, bias, rows, N, ACTIVATION, GATED)
    if residual is not None:
        y += carried
    tl.store(out + rows, y, rows < N)


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


def gemv_tile(k: int, gated: bool, bits: int) -> Tile:
    """Narrower weights come in more rows, which share the work of preparing the vector."""
    columns = min(max(32, power_of_two(k)), 4096 if bits == 4 else 16384)
    rows = max(1, {4: 32768, 8: 16384}.get(bits, 4096) // columns)
    if gated and rows > (4 if bits == 8 else 1):
        rows //= 2
    if k < columns <= 4096:  # one such row is too little work for a program
        rows = max(rows, 2)
    return Tile(rows, columns, max(4, columns // 2048))


def gemv(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    norm: Norm | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    pdl: bool = False,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`linear`'s result, in `dtype` if given, and its sum if it has an addend."""
    n, total = weight.shape[0] // (2 if gated else 1), None
    if addend is not None:
        addend, total = addend.contiguous(), x.new_empty(x.shape)
    out = x.new_empty((*x.shape[:-1], n), dtype=dtype)
    tile = gemv_tile(x.shape[-1], gated, bits_per_weight(weight))
    gemv_kernel[(blocks(n, tile.rows),)](
        x.contiguous(), addend, total, kernel_weights(weight), bias, residual, out,
        *norm_arguments(norm), n, activation, gated, tile.rows, tile.columns,
        num_warps=tile.warps, **chained(pdl),
    )  # fmt: skip
    return out, total
