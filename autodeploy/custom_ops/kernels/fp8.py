"""FP8 (e4m3) numbers. Kernels hold them as bytes, since GPUs before 8.9 have no such type."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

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
