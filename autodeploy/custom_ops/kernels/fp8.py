"""FP8 (e4m3) numbers. Kernels hold them as bytes, since GPUs before 8.9 have no such type."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.layout import blocks, power_of_two
from autodeploy.formats.codes import E4M3, E4M3_MAX

LARGEST = tl.constexpr(E4M3_MAX)


def as_bytes(x: Tensor) -> Tensor:
    """`x` as a kernel takes it."""
    return x.view(torch.uint8) if x.dtype == E4M3 else x


@triton.jit
def from_e4m3(codes):
    """As float16, which holds every value."""
    if cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = codes.to(tl.uint16)
        bits = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16)
        values = (bits.to(tl.float16, bitcast=True) * 256.0).to(tl.float16)
    return values


@triton.jit
def to_e4m3(x):
    """The nearest code to a float32, and the largest for anything beyond it."""
    if cuda_capability_geq(8, 9):
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), LARGEST)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        small = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum's last bit is 2 ** -9
        codes = (tl.where(size < 0.015625, small, normal) | tl.where(x < 0, 0x80, 0)).to(tl.uint8)
    return codes


@triton.jit
def round_inputs_kernel(
    x, codes, scales, x_stride,
    K: tl.constexpr, GROUPS: tl.constexpr, BLOCK_GROUPS: tl.constexpr, GROUP: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    row, groups = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_GROUPS)[:, None]
    columns = groups * GROUP + tl.arange(0, GROUP)[None, :]
    release_next(PDL)
    wait_for_previous(PDL)
    values = tl.load(x + row * x_stride + columns, columns < K, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-30) / LARGEST
    tl.store(codes + row * K + columns, to_e4m3(values * (1 / scale)), columns < K)
    tl.store(scales + row * GROUPS + groups, scale, groups < GROUPS)


def round_inputs(x: Tensor, group: int | None, pdl: bool) -> tuple[Tensor, Tensor]:
    """Rows as bytes of FP8, and float32 scales: one for each row, or each `group` of its values."""
    (rows, width), block = x.shape, group or power_of_two(x.shape[1])
    groups = blocks(width, block)
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    scales = x.new_empty((rows, groups), dtype=torch.float32)
    round_inputs_kernel[(rows,)](
        x, codes, scales, x.stride(0), width, groups, power_of_two(groups), block,
        num_warps=min(16, max(4, power_of_two(width) // 1024)), **chained(pdl),
    )  # fmt: skip
    return codes, scales
