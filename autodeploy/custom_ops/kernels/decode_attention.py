"""Split-KV attention for sequences with one new token, from raw Q, K and V in one launch."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.attention import AttentionOptions
from autodeploy.custom_ops.kernels.cache_values import from_cache, load_cache_scales
from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.heads import load_heads, store_keys_values
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import power_of_two
from autodeploy.custom_ops.kernels.softmax_tiles import (
    LOG2_E,
    NO_SCORE,
    attend_tile,
    first_visible,
    load_tile,
    option_arguments,
    split_span,
    to_scores,
)
from autodeploy.custom_ops.step import Step

SPLIT_WARPS = 1024  # all sequences are split until about this many warps can run
MAX_SPLITS = 32
LONG_SPLITS = 8  # in a full batch, for its longer sequences


@kernel("fewest")
def decode_kernel(
    cache_slots, query_starts, lengths, page_starts, pages, sinks, partials, arrivals, out, fewest,
    cache, cache_scales, q, k, v, q_weight, k_weight, cos, sin, q_stride, k_stride, v_stride,
    Q_EPS: tl.constexpr, Q_OFFSET: tl.constexpr, K_EPS: tl.constexpr, K_OFFSET: tl.constexpr,
    ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, CHUNK: tl.constexpr, SOFTCAP: tl.constexpr,
    SLOPES: tl.constexpr, BLOCK_GROUP: tl.constexpr, BLOCK_KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program attends one KV head's queries to one span of the sequence's cached tokens.

    Split 0 also takes the new token, straight from registers, and stores it in the cache.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    ROWS: tl.constexpr = 16 if BLOCK_GROUP < 16 else BLOCK_GROUP  # the least that `tl.dot` takes
    pair, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    sequence, head = pair // KV_HEADS, pair % KV_HEADS
    release_next(PDL)

    token = tl.load(query_starts + sequence)
    is_decode = tl.load(query_starts + sequence + 1) - token == 1
    position = tl.load(lengths + sequence).to(tl.int32) - 1
    table = pages + tl.load(page_starts + sequence)
    first = first_visible(position, WINDOW, CHUNK)
    span, active = split_span(position - first, fewest, splits, BLOCK_KEYS)
    if (split >= active) | (not is_decode):
        if pair + split == 0:  # idle programs leave at once, so that the next kernel can move in
            wait_for_previous(PDL)
        return

    start = first + split * span
    end = tl.minimum(start + span, position)
    offsets = tl.arange(0, BLOCK_KEYS)
    keys, values = load_tile(
        cache, table, head, start + offsets, end, True, KV_HEADS, PAGE, HEAD_DIM, BLOCK_D
    )
    slot, scales = tl.load(cache_slots + token), load_cache_scales(cache_scales, head, KV_HEADS)
    wait_for_previous(PDL)

    rows, dims = tl.arange(0, ROWS), tl.arange(0, BLOCK_D)[None, :]
    heads = head * GROUP + rows
    one = tl.zeros([1, 1], tl.int32)
    new_value = tl.load(v + token * v_stride + head * HEAD_DIM + dims, dims < HEAD_DIM, other=0.0)
    new_key = load_heads(
        k + token * k_stride + head * HEAD_DIM + one, one == 0, token, k_weight, cos, sin,
        K_EPS, K_OFFSET, ROTARY, INTERLEAVED, HEAD_DIM, BLOCK_D,
    )  # fmt: skip
    queries = load_heads(
        q + token * q_stride + heads[:, None] * HEAD_DIM, rows[:, None] < GROUP, token, q_weight,
        cos, sin, Q_EPS, Q_OFFSET, ROTARY, INTERLEAVED, HEAD_DIM, BLOCK_D,
    )  # fmt: skip
    new_key, new_value = store_keys_values(
        cache, scales, slot, head, new_key, new_value, split == 0, KV_HEADS, PAGE, HEAD_DIM, BLOCK_D
    )
    new_key, new_value = from_cache(new_key, tl.float32), from_cache(new_value, tl.float32)
    if cache_scales is not None:
        queries = (queries * scales[0]).to(queries.dtype)

    # Other splits start from NO_SCORE, which their first real score wipes out.
    score = to_scores(tl.sum(queries.to(tl.float32) * new_key, 1), SCALE, SOFTCAP)
    peak = tl.where(split == 0, score, NO_SCORE)
    mass = tl.full([ROWS], 1.0, tl.float32)
    acc = tl.broadcast_to(new_value, ROWS, BLOCK_D)
    if sinks is not None:
        sink = tl.load(sinks + heads, rows < GROUP, other=0.0).to(tl.float32) * LOG2_E
        peak = tl.where(split == 0, tl.maximum(score, sink), NO_SCORE)
        weight = tl.exp2(score - tl.maximum(score, sink))
        mass = weight + tl.exp2(sink - tl.maximum(score, sink))
        acc *= weight[:, None]

    visible = start + offsets[None, :] < end
    peak, mass, acc = attend_tile(
        queries, keys, values, visible, peak, mass, acc,
        heads[:, None], position - start - offsets[None, :], SCALE, SOFTCAP, SLOPES,
    )  # fmt: skip
    for tile in range(start + BLOCK_KEYS, end, BLOCK_KEYS):
        keys, values = load_tile(
            cache, table, head, tile + offsets, end, True, KV_HEADS, PAGE, HEAD_DIM, BLOCK_D
        )
        visible = tile + offsets[None, :] < end
        peak, mass, acc = attend_tile(
            queries, keys, values, visible, peak, mass, acc,
            heads[:, None], position - tile - offsets[None, :], SCALE, SOFTCAP, SLOPES,
        )  # fmt: skip
    acc = acc / mass[:, None] * scales[1]

    out += (token * HEADS + head * GROUP) * HEAD_DIM
    if active == 1:
        mask = (rows[:, None] < GROUP) & (dims < HEAD_DIM)
        tl.store(out + rows[:, None] * HEAD_DIM + dims, acc, mask)
    else:
        # Each split leaves its result and its softmax's log-denominator; the last one merges.
        results = partials + pair * splits * GROUP * BLOCK_D
        log_masses = partials + (tl.num_programs(0) * BLOCK_D + pair) * splits * GROUP
        mine = split * GROUP + rows
        tl.store(results + mine[:, None] * BLOCK_D + dims, acc, rows[:, None] < GROUP)
        tl.store(log_masses + mine, peak + tl.log2(mass), rows < GROUP)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + pair, 1, sem="acq_rel") == active - 1:
            tl.store(arrivals + pair, 0)
            merge_splits(results, log_masses, active, out, GROUP, HEAD_DIM, BLOCK_GROUP, BLOCK_D)


@triton.jit
def merge_splits(
    results, log_masses, active, out,
    GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_GROUP: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Average the splits by their masses, in a fixed order whichever program does it."""
    BLOCK_SPLITS: tl.constexpr = 8 if BLOCK_GROUP * BLOCK_D <= 512 else 2
    rows = tl.arange(0, BLOCK_GROUP)[:, None, None]
    dims = tl.arange(0, BLOCK_D)[None, None, :]
    peak = tl.full([BLOCK_GROUP, 1, 1], NO_SCORE, tl.float32)
    mass = tl.zeros([BLOCK_GROUP, 1, 1], tl.float32)
    acc = tl.zeros([BLOCK_GROUP, 1, BLOCK_D], tl.float32)
    for start in tl.range(0, active, BLOCK_SPLITS, num_stages=1):
        splits = start + tl.arange(0, BLOCK_SPLITS)[None, :, None]
        at, mask = splits * GROUP + rows, (splits < active) & (rows < GROUP)
        scores = tl.load(log_masses + at, mask, other=NO_SCORE, cache_modifier=".cg")
        values = tl.load(results + at * BLOCK_D + dims, mask, other=0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1, keep_dims=True)
        acc = acc * decay + tl.sum(weights * values, 1, keep_dims=True)
        peak = new_peak
    tl.store(out + rows * HEAD_DIM + dims, acc / mass, (rows < GROUP) & (dims < HEAD_DIM))


def decode_tile(pairs: int, rows: int, head_bytes: int) -> tuple[int, int]:
    """Keys per tile, and warps. Where programs are many, lone warps need no barriers."""
    if rows <= 16 and head_bytes <= 256:
        if rows <= 4 and pairs >= (512 if head_bytes > 128 else 128):
            return (16 if head_bytes > 128 else 32), 1
        if pairs >= 256:
            return 32, 2
    return min(64, 16384 // head_bytes), 8 if head_bytes >= 256 and pairs <= 32 else 4


def decode_attention(
    heads: dict[str, Any],
    step: Step,
    options: AttentionOptions,
    sinks: Tensor | None,
    arrivals: Tensor,
    out: Tensor,
    pdl: bool,
) -> None:
    pairs, group = step.shape.decodes * heads["KV_HEADS"], heads["HEADS"] // heads["KV_HEADS"]
    widest = max(out.element_size(), heads["cache"].element_size())
    keys, warps = decode_tile(pairs, group, heads["BLOCK_D"] * widest)
    fewest = min(MAX_SPLITS, max(1, SPLIT_WARPS // (pairs * min(warps, 4))))
    splits = max(fewest, 2 if step.shape.padded else LONG_SPLITS)  # padding is mostly idle programs
    partials = out.new_empty(pairs * splits * group * (heads["BLOCK_D"] + 1), dtype=torch.float32)
    decode_kernel[(pairs, splits)](
        *step.device, sinks, partials, arrivals, out, fewest,
        BLOCK_GROUP=power_of_two(group), BLOCK_KEYS=keys, num_warps=warps, num_stages=2,
        **heads, **option_arguments(options), **chained(pdl),
    )  # fmt: skip
