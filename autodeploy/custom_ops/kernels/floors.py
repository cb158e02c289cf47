"""`token_floors` without a sort: 16-bit logits have few enough values to count each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.layout import blocks, unit_stride

VALUES = tl.constexpr(1 << 16)
ROW = tl.constexpr((1 << 16) + 16)  # a row's counts, then its largest key
BLOCK = 2048


@triton.jit
def count_kernel(logits, counts, stride, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bits = tl.load(logits + row * stride + columns, columns < VOCAB).to(tl.uint16, bitcast=True)
    bits = bits.to(tl.int32)
    keys = tl.where(bits >= 0x8000, 0xFFFF - bits, bits + 0x8000)  # in the order of the values
    tl.atomic_add(counts + row * ROW + keys, 1, columns < VOCAB, sem="relaxed")
    largest = tl.max(tl.where(columns < VOCAB, keys, 0))
    tl.atomic_max(counts + row * ROW + VALUES, largest, sem="relaxed")


@triton.jit
def value_of(keys, DTYPE: tl.constexpr):
    bits = tl.where(keys >= 0x8000, keys - 0x8000, 0xFFFF - keys)
    return bits.to(tl.uint16).to(DTYPE, bitcast=True).to(tl.float32)


@triton.jit
def descend(
    counts, top, temperature, limit, BY_MASS: tl.constexpr, DTYPE: tl.constexpr, BLOCK: tl.constexpr
):
    """Keep values from `top` down until they reach `limit`. Returns the last, and their mass."""
    start, lowest, reached, mass = top, top, 0.0, 0.0
    while (start >= 0) & (reached < limit):
        keys = start - tl.arange(0, BLOCK)
        count = tl.load(counts + keys, keys >= 0, other=0).to(tl.float32)
        gaps = value_of(keys, DTYPE) - value_of(top, DTYPE)
        masses = tl.where(count > 0, count * tl.exp(gaps / temperature), 0.0)
        amounts = masses if BY_MASS else count
        kept = (count > 0) & (reached + tl.cumsum(amounts, 0) - amounts < limit)
        lowest = tl.minimum(lowest, tl.min(tl.where(kept, keys, top)))
        mass += tl.sum(tl.where(kept, masses, 0.0))
        reached += tl.sum(amounts)
        start -= BLOCK
    return lowest, mass


@triton.jit
def floor_kernel(counts, filters, floors, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    counts += row * ROW
    temperature, top_k = (
        tl.maximum(tl.load(filters + 4 * row), 1e-30),
        tl.load(filters + 4 * row + 1),
    )
    top_p, min_p = tl.load(filters + 4 * row + 2), tl.load(filters + 4 * row + 3)
    top = tl.load(counts + VALUES)
    most = tl.where(top_k > 0, top_k, float("inf"))
    lowest, mass = descend(counts, top, temperature, most, False, DTYPE, BLOCK)
    if top_p < 1:
        nucleus, _ = descend(counts, top, temperature, top_p * mass, True, DTYPE, BLOCK)
        lowest = tl.maximum(lowest, nucleus)
    least_likely = value_of(top, DTYPE) + temperature * tl.log(min_p)
    tl.store(floors + row, tl.maximum(value_of(lowest, DTYPE), least_likely))


def token_floors(logits: Tensor, filters: Tensor) -> Tensor:
    logits = unit_stride(logits)
    rows, vocab = logits.shape
    counts, floors = logits.new_zeros((rows, ROW.value), dtype=torch.int32), filters.new_empty(rows)
    count_kernel[(rows, blocks(vocab, BLOCK))](logits, counts, logits.stride(0), vocab, BLOCK)
    dtype = tl.bfloat16 if logits.dtype == torch.bfloat16 else tl.float16
    floor_kernel[(rows,)](counts, filters, floors, dtype, 2 * BLOCK, num_warps=16)
    return floors
