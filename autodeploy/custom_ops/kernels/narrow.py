"""`norm(x + addend)` as quantized weights want it: scaled into a narrow type, and reordered."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.fp8 import LARGEST, to_e4m3
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import as_rows, blocks, power_of_two
from autodeploy.custom_ops.kernels.norm import inverse_rms, load_scale, norm_arguments
from autodeploy.custom_ops.rms_norm import Norm

SHUFFLED = tl.constexpr(128)  # columns that `shuffle` moves among each other

Narrowed = tuple[Tensor, Tensor, Tensor | None]  # rows, their float32 scales, and any sum


@triton.jit
def shuffle(x):
    """Reorder columns, so that those which Hopper's tensor cores give one thread were 32 in a row.

    The thread then decodes 16 bytes of 4-bit codes where it loaded them. A product does not
    change if both of its sides are shuffled.
    """
    return x.reshape(x.numel // SHUFFLED, 4, 16, 2).permute(0, 2, 1, 3).reshape(x.shape)


@kernel()
def narrow_kernel(
    x, addend, total, out, scales, x_stride, norm_weight, EPS: tl.constexpr, OFFSET: tl.constexpr,
    K: tl.constexpr, COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr, BLOCK_GROUPS: tl.constexpr, GROUP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, groups = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_GROUPS)[:, None]
    columns = groups * GROUP + tl.arange(0, GROUP)[None, :]
    release_next(PDL)
    gain = load_scale(norm_weight, columns, columns < K, OFFSET)
    wait_for_previous(PDL)
    values = tl.load(x + row * x_stride + columns, columns < K, other=0.0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + row * K + columns, columns < K, other=0.0).to(tl.float32)
        tl.store(total + row * K + columns, values, columns < K)
    if EPS is not None:
        values *= inverse_rms(tl.sum(values * values), K, EPS) * gain
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-30)
    if out.dtype.element_ty == tl.uint8:
        scale /= LARGEST
        narrowed = to_e4m3(values * (1 / scale))
    else:  # a power of two rounds nothing, and this one uses all of float16's range
        scale = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) / 2**14
        narrowed = shuffle((values * (1 / scale)).to(out.dtype.element_ty))
    tl.store(out + row * COLUMNS + columns, narrowed, columns < COLUMNS)
    tl.store(scales + row * GROUPS + groups, scale, groups < GROUPS)


def to_fp8(
    x: Tensor, addend: Tensor | None, norm: Norm | None, group: int | None, pdl: bool
) -> Narrowed:
    """Bytes of FP8, with a scale for each row, or for each `group` of its values."""
    return _launch(x, addend, norm, x.shape[-1], torch.uint8, group, pdl)


def to_shuffled(
    x: Tensor, addend: Tensor | None, norm: Norm | None, dtype: torch.dtype, pdl: bool
) -> Narrowed:
    """16-bit rows with a scale each, padded with zeros to whole blocks of `shuffle`."""
    columns = blocks(x.shape[-1], SHUFFLED.value) * SHUFFLED.value
    return _launch(x, addend, norm, columns, dtype, None, pdl)


def _launch(
    x: Tensor, addend: Tensor | None, norm: Norm | None, columns: int, dtype: torch.dtype,
    group: int | None, pdl: bool,
) -> Narrowed:  # fmt: skip
    total = None
    if addend is not None:
        addend, total = addend.contiguous(), x.new_empty(x.shape)
    x, block = as_rows(x), group or power_of_two(columns)
    groups = blocks(columns, block)
    out = x.new_empty((len(x), columns), dtype=dtype)
    scales = x.new_empty((len(x), groups), dtype=torch.float32)
    narrow_kernel[(len(x),)](
        x, addend, total, out, scales, x.stride(0), *norm_arguments(norm), x.shape[1], columns,
        groups, power_of_two(groups), block,
        num_warps=min(16, max(4, power_of_two(columns) // 1024)), **chained(pdl),
    )  # fmt: skip
    return out, scales, total
