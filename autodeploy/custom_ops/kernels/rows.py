"""`dequantize` and `lookup`: whole rows of a matrix, decoded."""

import math

import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import blocks, power_of_two
from autodeploy.custom_ops.kernels.strips import kernel_weights, load_tile
from autodeploy.formats import Matrix, Quantized

BLOCK = 4096


@kernel("count")
def rows_kernel(
    weights, ids, out, count, BLOCK_ROWS: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr
):
    K: tl.constexpr = weights.K
    PIECES: tl.constexpr = (K + WIDTH - 1) // WIDTH
    start = tl.program_id(0) % PIECES * WIDTH
    index = (tl.program_id(0) // PIECES).to(tl.int64) * BLOCK_ROWS
    index += tl.arange(0, BLOCK_ROWS)[:, None]
    release_next(PDL)
    wait_for_previous(PDL)
    rows = index if ids is None else tl.load(ids + index, index < count, other=0)
    tile = load_tile(weights, rows, index < count, start, WIDTH, out.dtype.element_ty)
    columns = start + tl.arange(0, WIDTH)[None, :]
    tl.store(out + index * K + columns, tile, (index < count) & (columns < K))


def dequantize(weight: Quantized, pdl: bool = False) -> Tensor:
    return _decode(weight, None, weight.codes.new_empty(weight.shape, dtype=weight.dtype), pdl)


def dense(weight: Matrix, pdl: bool = False) -> Tensor:
    return dequantize(weight, pdl) if isinstance(weight, Quantized) else weight


def lookup(table: Matrix, ids: Tensor, pdl: bool = False) -> Tensor:
    """The table may be in pinned host memory, which the kernel then reads directly."""
    out = ids.new_empty((*ids.shape, table.shape[1]), dtype=table.dtype)
    return _decode(table, ids.contiguous(), out, pdl)


def _decode(matrix: Matrix, ids: Tensor | None, out: Tensor, pdl: bool) -> Tensor:
    count, k = math.prod(out.shape[:-1]), out.shape[-1]
    width = min(power_of_two(k), 512)
    rows = BLOCK // width
    rows_kernel[(blocks(count, rows) * blocks(k, width),)](
        kernel_weights(matrix), ids, out, count, rows, width, **chained(pdl)
    )
    return out
