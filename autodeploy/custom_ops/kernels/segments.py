"""Sharing out work that comes in segments of uneven length, without a table from the host."""

import triton
import triton.language as tl


@triton.jit
def find_block(
    starts, count, block,
    SHORTEST: tl.constexpr, ROWS_EACH: tl.constexpr, BLOCK: tl.constexpr, SEGMENTS: tl.constexpr,
    PAST_L1: tl.constexpr = False,
):  # fmt: skip
    """The segment that holds the `block`-th block of rows, and the block's first row within it.

    Segment i has the items from `starts[i]` to `starts[i + 1]`, each of ROWS_EACH rows, and is
    skipped if it has fewer than SHORTEST. Past the last block, the segment is `count` or more.
    """
    CACHE: tl.constexpr = ".cg" if PAST_L1 else ""
    index = tl.arange(0, SEGMENTS)
    ends = tl.load(starts + index + 1, index < count, other=0, cache_modifier=CACHE)
    begins = tl.load(starts + index, index < count, other=0, cache_modifier=CACHE)
    items = (ends - begins).to(tl.int32)
    block_counts = tl.where(items >= SHORTEST, tl.cdiv(items * ROWS_EACH, BLOCK), 0)
    earlier = tl.cumsum(block_counts, 0) <= block
    offset = (block - tl.sum(tl.where(earlier, block_counts, 0))) * BLOCK
    return tl.sum(earlier.to(tl.int32)), offset
