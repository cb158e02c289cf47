"""A row's k-th largest logit, by bisection between values that it holds."""

import triton
import triton.language as tl

from autodeploy.custom_ops.kernels.lanes import TILE, load_logits, tile_tokens


@triton.jit
def middle(low, high):
    """At least `low`, and less than `high`."""
    half = 0.5 * low + 0.5 * high
    return tl.where((low < half) & (half < high), half, low)


@triton.jit
def split(x, probe):
    """Along axis 0: how many exceed `probe`, the least of those, and the greatest of the rest."""
    over = x > probe
    least = tl.min(tl.where(over, x, float("inf")), 0)
    return tl.sum(over.to(tl.int32), 0), least, tl.max(tl.where(over, float("-inf"), x), 0)


@triton.jit
def tighten(low, high, k, count, least, greatest):
    """The bounds on the k-th largest, after a `split`."""
    high = tl.where(count < k, greatest, tl.where(count == k, least, high))
    return tl.where(count < k, low, least), high


@triton.jit
def kth_largest(row, k, VOCAB: tl.constexpr, LANES: tl.constexpr):
    maxima = tl.full([LANES], float("-inf"), tl.float32)
    for start in range(0, VOCAB, TILE * LANES):
        maxima = tl.maximum(maxima, tl.max(load_logits(row, tile_tokens(start, LANES), VOCAB), 0))
    top = tl.max(maxima, 0)
    low, high = tl.full([], float("-inf"), tl.float32), top
    while low < high:
        count, least, greatest = split(maxima, middle(low, high))
        low, high = tighten(low, high, k, count, least, greatest)

    # That is the answer too, unless some of the top k share a lane. So look just above it first.
    high, passes = top, 0
    while low < high:
        probe = tl.where(passes < 2, low, middle(low, high))
        counts = tl.zeros([LANES], tl.int32)
        over = tl.full([LANES], float("inf"), tl.float32)
        under = -over
        for start in range(0, VOCAB, TILE * LANES):
            more, lowest, highest = split(load_logits(row, tile_tokens(start, LANES), VOCAB), probe)
            counts, over, under = (
                counts + more,
                tl.minimum(over, lowest),
                tl.maximum(under, highest),
            )
        low, high = tighten(low, high, k, tl.sum(counts, 0), tl.min(over, 0), tl.max(under, 0))
        passes += 1
    return low
