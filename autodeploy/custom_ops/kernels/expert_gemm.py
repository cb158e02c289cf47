"""Experts for many tokens: sort (token, expert) pairs by expert, then two grouped GEMMs."""

import torch
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.epilogue import epilogue_arguments, expert_epilogue
from autodeploy.custom_ops.kernels.gemm_tiles import FP8_DEPTH
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import blocks, power_of_two
from autodeploy.custom_ops.kernels.narrow import to_fp8
from autodeploy.custom_ops.kernels.products import (
    add_tile,
    finish_tiles,
    fp8_weight,
)
from autodeploy.custom_ops.kernels.segments import find_block
from autodeploy.custom_ops.kernels.strips import kernel_weights
from autodeploy.custom_ops.kernels.sums import sum_parts
from autodeploy.custom_ops.moe import Experts
from autodeploy.formats import Matrix

FEW_PAIRS = 12  # for each expert: so few that memory bounds its product
SORT_BLOCK = 2048


@kernel("pair_count")
def sort_kernel(ids, order, starts, finished, pair_count, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """A program lists one expert's pairs. It counts the earlier ones itself: no atomics."""
    expert, offsets = tl.program_id(0), tl.arange(0, BLOCK)
    release_next(PDL)
    wait_for_previous(PDL)
    earlier = tl.zeros([BLOCK], tl.int32)
    for start in range(0, pair_count, BLOCK):
        chosen = tl.load(ids + start + offsets, start + offsets < pair_count, other=2**30)
        earlier += (chosen < expert).to(tl.int32)
    end = tl.sum(earlier)
    tl.store(starts + expert, end)
    if finished is not None:
        tl.store(finished + expert, 0)
    for start in range(0, pair_count, BLOCK):
        chosen = tl.load(ids + start + offsets, start + offsets < pair_count, other=2**30)
        mine = (chosen == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(mine, 0) - 1, start + offsets, mine == 1)
        end += tl.sum(mine)
    if expert == 0:
        tl.store(starts + tl.num_programs(0), pair_count)


@kernel()
def grouped_kernel(
    x, x_scales, order, starts, finished, shares, weights, bias, out, x_stride,
    AWAITED: tl.constexpr, SCALES: tl.constexpr,
    EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr,
    STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program multiplies one block of one expert's pairs by a block of that expert's rows.

    With `finished`, the second product overlaps the end of the first, which counts each expert's
    finished programs there. The second waits only for AWAITED of them for each block of pairs.
    It cannot starve them: it starts once all of them have, and so after the sort too. It reads
    the sort's results past L1, which only a wait is sure to refresh.
    """
    CACHE: tl.constexpr = ".cg" if AWAITED else ""
    COUNTS: tl.constexpr = finished is not None and AWAITED == 0
    column_blocks: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    K: tl.constexpr = weights.K
    block = tl.program_id(0) // column_blocks
    rows = tl.program_id(0) % column_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    if AWAITED == 0 or tl.program_id(0) == tl.num_programs(0) - 1:
        wait_for_previous(PDL)
    release_next(PDL and COUNTS)
    expert, offset = find_block(starts, EXPERTS, block, 1, 1, BLOCK_M, BLOCK_EXPERTS, AWAITED > 0)
    if expert >= EXPERTS:
        return
    begin = tl.load(starts + expert, cache_modifier=CACHE)
    end = tl.load(starts + expert + 1, cache_modifier=CACHE)
    places = begin + offset + tl.arange(0, BLOCK_M)[:, None]
    valid = places < end
    pairs = tl.load(order + places, valid, other=0, cache_modifier=CACHE).to(tl.int64)
    expert = expert.to(tl.int64)
    depth = tl.arange(0, BLOCK_K)
    inputs = x + pairs // PAIRS_PER_ROW * x_stride + depth[None, :]
    first = expert * ((2 if GATED else 1) * N)
    at = first + rows[:, None]
    exists, rows = (rows[:, None] < N) | (N % BLOCK_N == 0), rows[None, :]
    y = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    up = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    scales = None if x_scales is None else x_scales + pairs // PAIRS_PER_ROW * SCALES
    if AWAITED:
        needed = tl.cdiv(end - begin, BLOCK_M) * AWAITED
        while tl.atomic_add(finished + expert, 0, sem="acquire") < needed:
            pass
    for start in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        inside = depth < (BLOCK_K if K % BLOCK_K == 0 else K - start)
        values = tl.load(inputs + start, valid & inside[None, :], other=0)
        y = add_tile(y, weights, at, exists, start, values, scales, BLOCK_K, False, False)
        if GATED:
            up = add_tile(up, weights, at + N, exists, start, values, scales, BLOCK_K, False, False)
    release_next(PDL and not COUNTS)
    y = finish_tiles(y, weights, first + rows, rows < N, scales)
    if GATED:
        up = finish_tiles(up, weights, first + N + rows, rows < N, scales)
    y = expert_epilogue(y, up, bias, expert, rows, N, ACTIVATION, GATED, LIMIT, ALPHA)
    if shares is not None:
        y *= tl.load(shares + pairs, valid)
    tl.store(out + pairs * N + rows, y, valid & (rows < N))
    if COUNTS:
        tl.debug_barrier()
        tl.atomic_add(finished + expert, 1, sem="release")


def grouped_tile(pairs_per_expert: float, gated: bool, element_size: int) -> tuple[int, ...]:
    """Pairs, weight rows and depth of a tile, then warps and stages, for inputs of this size.

    The pairs must not depend on `gated`, since overlapping products count in blocks of them.
    """
    if element_size > 2:
        return 16, 32, 32, 4, 2
    if element_size == 1:
        pairs = 64 if pairs_per_expert <= 96 else 128
        return pairs, 64, FP8_DEPTH, 8 if gated and pairs == 128 else 4, 3
    if pairs_per_expert <= 4:
        return (16, 32, 256, 4, 3) if gated else (16, 32, 128, 2, 4)
    if pairs_per_expert <= 20:
        return (32, 64, 128, 4, 3) if gated else (32, 128, 128, 8, 3)
    if pairs_per_expert <= 96:
        return 64, 64 if gated else 128, 64, 4, 3
    return 128, 64 if gated else 128, 64, 8, 3


def expert_gemms(
    x: Tensor, experts: Experts, ids: Tensor, weights: Tensor, residual: Tensor | None, pdl: bool
) -> Tensor:
    (tokens, top_k), (count, size, width) = ids.shape, experts.down.shape
    pairs = tokens * top_k
    split = experts.first is not None  # then pairs with no weight sort last, and are left as zeros
    ids = ids.masked_fill(weights == 0, count) if split else ids
    order, starts = (ids.new_empty(n, dtype=torch.int32) for n in (pairs, count + split + 1))
    many = pairs / count > FEW_PAIRS
    # Either may put another kernel between the two products.
    finished = None if split or many else starts.new_empty(count)
    sort_kernel[(count + split,)](
        ids, order, starts, finished, pairs, SORT_BLOCK, num_warps=8, **chained(pdl)
    )

    def multiply(
        rows: Tensor, weight: Matrix, bias: Tensor | None, shares: Tensor | None, n: int,
        epilogue: tuple[object, ...], awaited: int,
    ) -> tuple[Tensor, int]:  # fmt: skip
        """Also returns how many programs each block of pairs has."""
        product, scales = (rows.new_zeros if split else rows.new_empty)(pairs, n), None
        if many and (fp8 := fp8_weight(weight)):
            rows, scales, _ = to_fp8(rows, None, None, fp8.format.group, pdl)
        m, columns, depth, warps, stages = grouped_tile(
            pairs / count, n < weight.shape[1], rows.element_size()
        )
        most_blocks = min(pairs, blocks(pairs, m) + count - 1)
        grouped_kernel[(most_blocks * blocks(n, columns),)](
            rows, scales, order, starts, finished, shares, kernel_weights(weight), bias, product,
            rows.stride(0), awaited, 0 if scales is None else scales.shape[1],
            count, power_of_two(count), pairs // len(rows), n, m, columns, depth,
            *epilogue, stages, num_warps=warps, **chained(pdl),
        )  # fmt: skip
        return product, blocks(n, columns)

    activated, plain = epilogue_arguments(experts), (None, False, None, 1.0)
    hidden, programs = multiply(x, experts.up, experts.up_bias, None, width, activated, 0)
    awaited = 0 if finished is None else programs
    outputs, _ = multiply(hidden, experts.down, experts.down_bias, weights, size, plain, awaited)
    return sum_parts(outputs, residual, x.new_empty(x.shape), pdl)
