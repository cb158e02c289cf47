"""`rms_norm` and `add_rms_norm`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import as_rows, blocks, power_of_two
from autodeploy.custom_ops.rms_norm import Norm


def norm_arguments(norm: Norm | None) -> tuple[Tensor | None, float | None, float]:
    """A kernel's norm weight, EPS and OFFSET. An EPS of None means no norm."""
    return (None, None, 0.0) if norm is None else (norm.weight, norm.eps, norm.offset)


@triton.jit
def load_scale(weight, columns, mask, OFFSET: tl.constexpr):
    """What a norm multiplies these columns by."""
    if weight is None:
        scale = tl.full(columns.shape, 1.0, tl.float32)
    else:
        scale = tl.load(weight + columns, mask, other=0.0).to(tl.float32)
        if OFFSET != 0:
            scale += OFFSET
    return scale


@triton.jit
def inverse_rms(sum_of_squares, WIDTH: tl.constexpr, EPS: tl.constexpr):
    return tl.rsqrt(sum_of_squares / WIDTH + EPS)


@kernel("row_count")
def norm_kernel(
    x, addend, weight, out, total, row_count, x_stride, addend_stride,
    WIDTH: tl.constexpr, EPS: tl.constexpr, OFFSET: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    mask = (rows < row_count) & (columns < WIDTH)
    release_next(PDL)
    scale = load_scale(weight, columns, columns < WIDTH, OFFSET)
    wait_for_previous(PDL)
    values = tl.load(x + rows * x_stride + columns, mask, other=0.0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + rows * addend_stride + columns, mask, other=0.0).to(tl.float32)
        tl.store(total + rows * WIDTH + columns, values, mask)
    values *= inverse_rms(tl.sum(values * values, 1), WIDTH, EPS)[:, None]
    tl.store(out + rows * WIDTH + columns, values * scale, mask)


def rms_norm(x: Tensor, norm: Norm, pdl: bool = False) -> Tensor:
    return _launch(x, None, None, norm, pdl)


def add_rms_norm(
    x: Tensor, addend: Tensor, norm: Norm, cast: torch.dtype | None = None, pdl: bool = False
) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, addend.dtype))
    return _launch(x, as_rows(addend), total, norm, pdl), total


def prologue(
    x: Tensor, addend: Tensor | None, norm: Norm | None, pdl: bool
) -> tuple[Tensor, Tensor | None]:
    """An op's prologue as a kernel of its own. Returns the op's input, and any sum."""
    if norm is None:
        return x, None
    return (
        (rms_norm(x, norm, pdl), None) if addend is None else add_rms_norm(x, addend, norm, pdl=pdl)
    )


def _launch(
    x: Tensor, addend: Tensor | None, total: Tensor | None, norm: Norm, pdl: bool
) -> Tensor:
    out = x.new_empty(x.shape, dtype=norm.dtype)
    x = as_rows(x)
    rows, width = x.shape
    block_width = power_of_two(width)
    block_rows = max(1, 1024 // block_width)
    norm_kernel[(blocks(rows, block_rows),)](
        x, addend, norm.weight, out, total,
        rows, x.stride(0), 0 if addend is None else addend.stride(0),
        width, norm.eps, norm.offset, block_rows, block_width,
        num_warps=min(16, max(4, block_width // 512)), **chained(pdl),
    )  # fmt: skip
    return out
