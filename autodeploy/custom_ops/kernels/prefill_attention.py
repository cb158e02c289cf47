"""Flash attention over the paged cache, for sequences with several new tokens."""

from typing import Any

import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.attention import AttentionOptions
from autodeploy.custom_ops.kernels.cache_values import load_cache_scales
from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import blocks, power_of_two
from autodeploy.custom_ops.kernels.segments import find_block
from autodeploy.custom_ops.kernels.softmax_tiles import (
    LOG2_E,
    NO_SCORE,
    attend_tile,
    first_visible,
    load_tile,
    option_arguments,
)
from autodeploy.custom_ops.step import Step

SHORT_PREFILL = 4096  # tokens, up to which small tiles are faster


@kernel("sequence_count")
def prefill_kernel(
    q, query_starts, lengths, page_starts, pages, sinks, sequence_count, cache, cache_scales,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, CHUNK: tl.constexpr, SOFTCAP: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr, SEQUENCES: tl.constexpr,
    SLOPES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program replaces one head's block of queries with its attention output."""
    head = tl.program_id(0)
    kv_head = head // (HEADS // KV_HEADS)
    block = tl.num_programs(1) - 1 - tl.program_id(1)  # late blocks take longest, so go first
    release_next(PDL)
    sequence, offset = find_block(
        query_starts, sequence_count, block, 2, 1, BLOCK_QUERIES, SEQUENCES
    )
    if sequence >= sequence_count:
        wait_for_previous(PDL)
        return

    token = tl.load(query_starts + sequence) + offset
    remaining = (tl.load(query_starts + sequence + 1) - token).to(tl.int32)
    length = tl.load(lengths + sequence).to(tl.int32)
    table = pages + tl.load(page_starts + sequence)
    position = length - remaining
    end = tl.minimum(position + BLOCK_QUERIES, length)
    rows, dims = tl.arange(0, BLOCK_QUERIES)[:, None], tl.arange(0, BLOCK_D)[None, :]
    pointers = q + (token * HEADS + head) * HEAD_DIM + (rows * (HEADS * HEAD_DIM) + dims)
    mask = (rows < remaining) & (dims < HEAD_DIM)
    wait_for_previous(PDL)

    queries = tl.load(pointers, mask, other=0.0)
    peak = tl.full([BLOCK_QUERIES], NO_SCORE, tl.float32)
    if sinks is not None:
        peak = tl.zeros_like(peak) + tl.load(sinks + head).to(tl.float32) * LOG2_E
    mass = tl.full([BLOCK_QUERIES], 1.0, tl.float32)
    acc = tl.zeros([BLOCK_QUERIES, BLOCK_D], tl.float32)
    offsets = tl.arange(0, BLOCK_KEYS)

    if WINDOW is None and CHUNK is None:  # every query sees all of the tiles before the diagonal
        masked_from = position // BLOCK_KEYS * BLOCK_KEYS
        for tile in range(0, masked_from, BLOCK_KEYS):
            keys, values = load_tile(
                cache, table, kv_head, tile + offsets, end, False, KV_HEADS, PAGE, HEAD_DIM, BLOCK_D
            )
            peak, mass, acc = attend_tile(
                queries, keys, values, None, peak, mass, acc,
                head, position + rows - tile - offsets[None, :], SCALE, SOFTCAP, SLOPES,
            )  # fmt: skip
    else:
        masked_from = first_visible(position, WINDOW, CHUNK)
    for tile in range(masked_from, end, BLOCK_KEYS):
        keys, values = load_tile(
            cache, table, kv_head, tile + offsets, end, True, KV_HEADS, PAGE, HEAD_DIM, BLOCK_D
        )
        visible = tile + offsets[None, :] <= position + rows
        if WINDOW is not None or CHUNK is not None:
            visible &= tile + offsets[None, :] >= first_visible(position + rows, WINDOW, CHUNK)
        peak, mass, acc = attend_tile(
            queries, keys, values, visible, peak, mass, acc,
            head, position + rows - tile - offsets[None, :], SCALE, SOFTCAP, SLOPES,
        )  # fmt: skip
    _, v_scale = load_cache_scales(cache_scales, kv_head, KV_HEADS)
    tl.store(pointers, acc / mass[:, None] * v_scale, mask)


def prefill_tile(tokens: int, block_d: int, element_size: int) -> tuple[int, int, int, int]:
    """Queries and keys per tile, warps and pipeline stages, for prefills of about `tokens`."""
    if element_size > 2:
        return 16, 16, 4, 1
    if block_d > 128:
        return 64, 32, 8, 2
    if tokens <= SHORT_PREFILL:
        return 64, 64, 4, 2
    return 128 if block_d == 128 else 64, 64, 4, 3


def prefill_attention(
    q: Tensor,
    layout: dict[str, Any],
    step: Step,
    options: AttentionOptions,
    sinks: Tensor | None,
    max_batch_size: int,
    pdl: bool,
) -> None:
    """Attend in place. `q` is contiguous, and the cache already holds this step's tokens."""
    tokens, heads = step.shape.tokens, q.shape[2]
    widest = max(q.element_size(), layout["cache"].element_size())
    each = tokens // step.shape.prefills  # a CUDA graph has room for many, so takes small tiles
    queries, keys, warps, stages = prefill_tile(each, layout["BLOCK_D"], widest)
    prefill_kernel[(heads, blocks(tokens, queries) + step.shape.prefills - 1)](
        q, *step.device[1:], sinks, step.shape.sequences,
        BLOCK_QUERIES=queries, BLOCK_KEYS=keys, SEQUENCES=power_of_two(max_batch_size),
        num_warps=warps, num_stages=stages,
        **layout, **option_arguments(options), **chained(pdl),
    )  # fmt: skip
