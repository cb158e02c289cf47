"""Multiplying by weights in any format: one vector in registers, or tokens on tensor cores."""

import triton
import triton.language as tl

from autodeploy.custom_ops.kernels.fp8 import from_e4m3
from autodeploy.custom_ops.kernels.gemm_tiles import FP8_DEPTH
from autodeploy.custom_ops.kernels.narrow import shuffle
from autodeploy.custom_ops.kernels.strips import (
    FP4_SHRINK,
    NVFP4_SHRINK,
    UNIT,
    code_values,
    decode,
    fma_pairs,
    group_factors,
    halves,
    load_strip,
    nvfp4_values,
    paired,
    spread,
    word_pair,
)
from autodeploy.formats import Matrix, Quantized


def fp8_weight(weight: Matrix) -> Quantized | None:
    """`weight`, if many tokens may meet it as FP8."""
    if isinstance(weight, Quantized) and weight.format.fp8_inputs:
        return weight if weight.format.group in (None, FP8_DEPTH) else None
    return None


@triton.jit
def load_vector_strip(weights, rows, valid, start, beside, WIDTH: tl.constexpr):
    """A strip for `times_vector`, and the indices at which to load its vector.

    A thread loads 16 bytes of codes. As [threads, pieces, 8], the indices make Triton give it
    their part of the vector too, which then need not pass through shared memory.
    """
    EACH: tl.constexpr = 8 if weights.FORMAT == "plain" else 16 if weights.FORMAT == "fp8" else 32
    firsts = tl.arange(0, WIDTH // EACH)[:, None] * EACH + tl.arange(0, EACH // 8)[None, :] * 8
    columns = start + firsts[:, :, None] + tl.arange(0, 8)[None, None, :]
    return load_strip(weights, rows, valid, start, beside, WIDTH, EACH, True), columns


@triton.jit
def times_vector(strip, values, FORMAT: tl.constexpr, EXACT: tl.constexpr):
    """Each row of a strip times float32 `values`. Unless EXACT, they may be rounded to 11 bits."""
    codes, scales, zeros, row_scales = strip
    values = values.reshape(values.numel)
    if FORMAT == "plain":
        y = tl.sum(codes.to(tl.float32) * values[None, :], 1)
    else:
        UNITS: tl.constexpr = values.shape[0] // UNIT
        if FORMAT == "fp8" or EXACT:
            products = code_values(codes, zeros, FORMAT).to(tl.float32) * values[None, :]
            sums = tl.sum(products.reshape(codes.shape[0], UNITS, UNIT), 2)
            if FORMAT == "nvfp4" or FORMAT == "mxfp4":
                sums *= FP4_SHRINK
        else:
            sums = unit_sums(codes, spread(zeros, UNITS), values, FORMAT)
        sums *= spread(group_factors(scales, FORMAT), UNITS)
        if row_scales.shape[1] > 1:  # experts side by side
            y = tl.sum(sums * spread(row_scales, UNITS), 1)
        else:
            y = (tl.sum(sums, 1, keep_dims=True) * row_scales).reshape(codes.shape[0])
    return y


@triton.jit
def unit_sums(words, zeros, values, FORMAT: tl.constexpr):
    """4-bit codes times `values`, summed over each 16 columns, two columns an instruction.

    Each 16 values are scaled by their own largest, so float16's range is never in the way.
    """
    UNITS: tl.constexpr = values.shape[0] // UNIT
    RANGE: tl.constexpr = 256.0 if FORMAT == "int4" else FP4_SHRINK
    values = values.reshape(UNITS, UNIT)
    largest = tl.maximum(tl.max(tl.abs(values), 1), 1e-30)
    values *= (1 / largest * RANGE)[:, None]
    even, odd = tl.split(values.reshape(UNITS, 2, 2, 2, 2))
    firsts, seconds = tl.split(paired(even, odd).permute(0, 2, 3, 1))
    first_words, second_words = tl.split(words.reshape(words.shape[0], UNITS, 2))
    sums = add_word(tl.zeros_like(first_words), first_words, zeros, firsts, FORMAT)
    low, high = halves(add_word(sums, second_words, zeros, seconds, FORMAT))
    sums = low.to(tl.float32) + high.to(tl.float32)
    return sums * (largest / (RANGE if FORMAT == "int4" else 1.0))[None, :]


@triton.jit
def add_word(sums, words, zeros, pairs, FORMAT: tl.constexpr):
    """`pairs` [units, 2, 2] holds the four pairs of values for each column of `words`."""
    evens, odds = tl.split(pairs)
    x0, x2 = tl.split(evens)
    x1, x3 = tl.split(odds)
    sums = fma_pairs(word_pair(words, zeros, 0, FORMAT), x0[None, :], sums)
    sums = fma_pairs(word_pair(words, zeros, 1, FORMAT), x1[None, :], sums)
    sums = fma_pairs(word_pair(words, zeros, 2, FORMAT), x2[None, :], sums)
    return fma_pairs(word_pair(words, zeros, 3, FORMAT), x3[None, :], sums)


@triton.jit
def add_tile(
    acc, weights, rows, valid, start, values, value_scales,
    WIDTH: tl.constexpr, WEIGHT_LEFT: tl.constexpr, ONCE: tl.constexpr,
):  # fmt: skip
    """`acc + tile @ values`, or without WEIGHT_LEFT `acc + values @ tile.T`.

    With `value_scales`, which points to each token's, the values come from narrow.py: FP8 bytes
    for FP8 weights, and shuffled columns for 4-bit ones.
    """
    strip = load_strip(weights, rows, valid, start, None, WIDTH, WIDTH, ONCE)
    if values.dtype == tl.uint8:
        tile = strip[0].to(tl.float8e4nv, bitcast=True)
        values = values.to(tl.float8e4nv, bitcast=True)
    elif weights.FORMAT == "fp8" and weights.GROUP == 0:
        tile = from_e4m3(strip[0]).to(tl.float32).to(values.dtype)
    elif value_scales is None:
        tile = decode(strip, weights.FORMAT, values.dtype)
    elif weights.FORMAT == "nvfp4":
        tile = shuffle(nvfp4_values(strip[0], strip[1]))
    else:
        tile = shuffle(decode(strip, weights.FORMAT, values.dtype))
    left, right = (tile, values) if WEIGHT_LEFT else (values, tl.trans(tile))
    if value_scales is not None and weights.FORMAT == "fp8" and weights.GROUP != 0:
        factors = strip[1] if WEIGHT_LEFT else tl.trans(strip[1])
        acc += tl.dot(left, right) * factors * tl.load(value_scales + start // weights.GROUP)
    else:
        acc = tl.dot(left, right, acc, input_precision="ieee")
    return acc


@triton.jit
def finish_tiles(acc, weights, rows, valid, value_scales):
    """Apply the scales that `add_tile` left out. `rows` broadcasts against `acc`."""
    if value_scales is not None and (weights.FORMAT != "fp8" or weights.GROUP == 0):
        acc *= tl.load(value_scales) * (NVFP4_SHRINK if weights.FORMAT == "nvfp4" else 1.0)
    if weights.row_scales is not None and (value_scales is not None or weights.FORMAT == "fp8"):
        acc *= tl.load(weights.row_scales + rows, valid)
    return acc
