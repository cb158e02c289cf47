"""The memory layout that kernels accept: any row stride, and unit stride along a row."""

from torch import Tensor


def unit_stride(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def as_rows(x: Tensor) -> Tensor:
    """`x` as a matrix. A column slice of a fused GEMM's output is not copied."""
    return unit_stride(x.reshape(-1, x.shape[-1]))


def blocks(size: int, block: int) -> int:
    """How many blocks cover `size`. Triton's own helpers cost microseconds on the host."""
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()
