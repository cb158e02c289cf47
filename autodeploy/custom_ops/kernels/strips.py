"""Reading weights in any format. Dense layers, experts, MLA and lookups all do it through here.

A strip is some columns of some rows, as they are stored: (codes, scales, zeros, row scales).
Loading it and decoding it are separate steps, so that a kernel can wait between them.
"""
# ruff: noqa: RUF005 (Triton compiles no starred expressions)

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from autodeploy.custom_ops.kernels.chain import prefetch_ranges
from autodeploy.custom_ops.kernels.fp8 import from_e4m3
from autodeploy.formats import Matrix, Quantized

UNIT = tl.constexpr(16)  # divides the width of a quantized matrix, and its groups
FP4_SHRINK = tl.constexpr(2.0**14)  # `word_pair` gives FP4's values divided by this
NVFP4_SHRINK = tl.constexpr(2.0**7)  # and `nvfp4_values` its weights


class Weights(NamedTuple):
    """A matrix as one argument of a kernel. The rows of experts follow each other."""

    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    row_scales: Tensor | None
    FORMAT: tl.constexpr  # "plain" if it is not quantized
    GROUP: tl.constexpr  # 0 if it has no `scales`
    K: tl.constexpr


def kernel_weights(matrix: Matrix) -> Weights:
    width = tl.constexpr(matrix.shape[-1])
    if not isinstance(matrix, Quantized):
        return Weights(matrix, None, None, None, tl.constexpr("plain"), tl.constexpr(0), width)
    (name, group, _), _, codes, scales, zeros, row_scales, _ = matrix
    settings = tl.constexpr(name), tl.constexpr(group or 0), width
    return Weights(codes, scales, zeros, row_scales, *settings)


@triton.constexpr_function
def gcd(a, b, c):
    return math.gcd(a, b, c)


@triton.jit
def locate(weights, rows, start, beside, PER: tl.constexpr, WIDTH: tl.constexpr):
    """Row, index within the row and mask of the items that each stand for PER columns."""
    COUNT: tl.constexpr = 1 if beside is None else len(beside)
    ITEMS: tl.constexpr = (weights.K + PER - 1) // PER
    items = start // PER + tl.arange(0, WIDTH // PER)
    mask = tl.arange(0, WIDTH // PER) < ITEMS * COUNT - start // PER
    mask |= ITEMS * COUNT % (WIDTH // PER) == 0
    if beside is not None:
        first = tl.zeros(items.shape, tl.int32)
        for slot in tl.static_range(COUNT):
            first = tl.where(items >= slot * ITEMS, beside[slot], first)
        rows, items = rows + first, items % ITEMS
    return rows, items, mask


@triton.jit
def load_strip(
    weights, rows, valid, start, beside, WIDTH: tl.constexpr, EACH: tl.constexpr, ONCE: tl.constexpr
):
    """WIDTH columns from `start` on, of `rows` [rows, 1]. What is not `valid` decodes as zero.

    `start` is a multiple of WIDTH, and inside the row.
    `beside` is None, or a tuple of experts' first rows, to see them side by side as one matrix.
    A thread loads the scales of EACH neighbouring columns, so that they need not change threads.
    Weights that are read ONCE should not displace anything in L2.
    """
    FORMAT: tl.constexpr = weights.FORMAT
    PER: tl.constexpr = 1 if FORMAT == "plain" or FORMAT == "fp8" else 8
    rows = rows.to(tl.int64)
    at, items, mask = locate(weights, rows, start, beside, PER, WIDTH)
    pointers = weights.codes + at * (weights.K // PER) + items
    codes = tl.load(pointers, valid & mask, other=0, eviction_policy="evict_first" if ONCE else "")

    # This many neighbouring columns are sure to share their scales.
    SPAN: tl.constexpr = gcd(EACH, weights.GROUP, 0 if beside is None else weights.K)
    scales = tl.full([1, 1], 1.0, tl.float32)  # parts that a format lacks compile to nothing
    zeros, row_scales = tl.zeros([1, 1], tl.uint8), scales
    if FORMAT != "plain":
        at, items, mask = locate(weights, rows, start, beside, SPAN, WIDTH)
        if weights.scales is not None:
            groups = items // (weights.GROUP // SPAN)
            groups += at * ((weights.K + weights.GROUP - 1) // weights.GROUP)
            if EACH < WIDTH:  # or Triton would give each thread 16 bytes of them
                groups = tl.max_contiguous(
                    groups, [1, EACH // SPAN if weights.GROUP == SPAN else 1]
                )
            scales = tl.load(weights.scales + groups, valid & mask, other=0)
            if weights.zeros is not None:
                zeros = tl.load(weights.zeros + groups, valid & mask, other=0)
        if weights.row_scales is not None:
            row_scales = tl.load(weights.row_scales + at, valid, other=0.0)
    return codes, scales, zeros, row_scales


@triton.jit
def prefetch_strip(weights, rows, valid, start, count):
    """Ask L2 for the codes of `count` columns from `start` on. `rows` has one for each thread."""
    PER: tl.constexpr = 1 if weights.FORMAT == "plain" or weights.FORMAT == "fp8" else 8
    firsts = weights.codes + rows.to(tl.int64) * (weights.K // PER) + start // PER
    prefetch_ranges(firsts, tl.where(valid, tl.minimum(count, weights.K - start) // PER, 0))


@triton.jit
def spread(x, COUNT: tl.constexpr):
    """Repeat each value along the last dimension until it has COUNT, unless it broadcasts."""
    if x.shape[-1] > 1 and x.shape[-1] < COUNT:
        x = tl.expand_dims(x, -1).broadcast_to(x.shape + [COUNT // x.shape[-1]])
        x = x.reshape(x.shape[:-2] + [COUNT])
    return x


@triton.jit
def group_factors(scales, FORMAT: tl.constexpr):
    if FORMAT == "nvfp4":
        scales = from_e4m3(scales)
    elif FORMAT == "mxfp4":
        scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return scales.to(tl.float32)


@triton.jit
def halves(pairs):
    """The two float16 numbers in each int32."""
    low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    return low.to(tl.float16, bitcast=True), high.to(tl.float16, bitcast=True)


@triton.jit
def paired(low, high):
    """Two float32 numbers rounded to float16, in each int32."""
    if is_cuda():
        pairs = tl.inline_asm_elementwise(
            "cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [low, high], tl.int32, True, 1
        )
    else:  # Triton's interpreter
        low = low.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
        pairs = low | high.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32) << 16
    return pairs


@triton.jit
def fma_pairs(a, b, c):
    """`a * b + c` on pairs of float16, which a GPU does in one instruction."""
    if is_cuda():
        result = tl.inline_asm_elementwise(
            "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1
        )
    else:
        a, b, c = halves(a), halves(b), halves(c)
        result = paired(a[0].to(tl.float32) * b[0] + c[0], a[1].to(tl.float32) * b[1] + c[1])
    return result


@triton.jit
def word_pair(words, zeros, INDEX: tl.constexpr, FORMAT: tl.constexpr):
    """Columns 2 * INDEX and the next of each word, as two float16. See formats/codes.py."""
    if FORMAT == "int4":  # 0x6400 + n is the float16 1024 + n, and 0xE400 + n its negative
        biased = (words >> (4 * INDEX)) & 0x000F000F | 0x64006400
        shift = (zeros.to(tl.int32) + 0xE400) * 0x00010001
        pairs = fma_pairs(biased, tl.full(words.shape, 0x3C003C00, tl.int32), shift)
    else:
        if INDEX == 1:
            words = words << 3
        elif INDEX == 2:
            words = (words & 0x40384038) * 66
        elif INDEX == 3:
            words = (words & 0x20072007) * 516
        pairs = words & (0x8E008E00 - 2**32)
    return pairs


@triton.jit
def code_values(codes, zeros, FORMAT: tl.constexpr):
    """Each column's value before any scale, as float16."""
    if FORMAT == "fp8":
        values = from_e4m3(codes)
    else:
        values = word_values(codes, spread(zeros, codes.shape[-1]), None, FORMAT)
    return values


@triton.jit
def word_values(words, zeros, factors, FORMAT: tl.constexpr):
    """Eight float16 for each word, times any `factors`, which are pairs too."""
    evens = tl.join(word_pair(words, zeros, 0, FORMAT), word_pair(words, zeros, 2, FORMAT))
    odds = tl.join(word_pair(words, zeros, 1, FORMAT), word_pair(words, zeros, 3, FORMAT))
    pairs = tl.join(evens, odds)
    if factors is not None:
        pairs = fma_pairs(pairs, factors.reshape(factors.shape + [1, 1]), tl.zeros_like(pairs))
    low, high = halves(pairs)
    return tl.join(low, high).reshape(words.shape[:-1] + [8 * words.shape[-1]])


@triton.jit
def nvfp4_values(codes, scales):
    """The weights before their rows' scales. Every such product is exact in float16."""
    factors = group_factors(scales, "nvfp4") * (FP4_SHRINK / NVFP4_SHRINK)
    return word_values(codes, None, spread(paired(factors, factors), codes.shape[-1]), "nvfp4")


@triton.jit
def decode(strip, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """The weights of a strip."""
    values, scales, zeros, row_scales = strip
    if FORMAT != "plain":
        factors = group_factors(scales, FORMAT) * row_scales
        if FORMAT == "nvfp4" or FORMAT == "mxfp4":
            factors *= FP4_SHRINK
        values = code_values(values, zeros, FORMAT).to(tl.float32)
        values *= spread(factors, values.shape[-1])
    return values.to(DTYPE)


@triton.jit
def load_tile(
    weights, rows, valid, start, WIDTH: tl.constexpr, DTYPE: tl.constexpr, ONCE: tl.constexpr = True
):
    return decode(
        load_strip(weights, rows, valid, start, None, WIDTH, WIDTH, ONCE), weights.FORMAT, DTYPE
    )
