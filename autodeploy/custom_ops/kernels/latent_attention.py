"""Attention over cached latents. All heads share the keys, so heads and tokens are both rows."""

import torch
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.cache_values import from_cache
from autodeploy.custom_ops.kernels.chain import chained, prefetch, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.fp8 import as_bytes
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import blocks, power_of_two
from autodeploy.custom_ops.kernels.segments import find_block
from autodeploy.custom_ops.kernels.softmax_tiles import NO_SCORE, fold_tile, split_span, to_scores
from autodeploy.custom_ops.step import Step

SPLIT_PROGRAMS = 128  # a decode step's sequences are split until about this many programs can run
MAX_SPLITS = 64
LONG_SPLITS = 4  # in a full batch, for its longer sequences
MERGE_VALUES = 8192  # that a program of `merge_kernel` loads


@kernel("sequence_count", "fewest")
def latent_kernel(
    queries, cache, query_starts, lengths, page_starts, pages, partials, log_masses, sequence_count,
    fewest, HEADS: tl.constexpr, RANK: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    SCALE: tl.constexpr, BLOCK_RANK: tl.constexpr, BLOCK_ROTARY: tl.constexpr,
    SEQUENCES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program attends a block of one sequence's (token, head) rows to one span of its keys."""
    WIDTH: tl.constexpr = RANK + ROTARY
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # late blocks take longest, so go first
    split, splits = tl.program_id(1), tl.num_programs(1)
    release_next(PDL)
    sequence, offset = find_block(
        query_starts, sequence_count, block, 1, HEADS, BLOCK_ROWS, SEQUENCES
    )
    if sequence >= sequence_count:
        return
    token = tl.load(query_starts + sequence)
    count = (tl.load(query_starts + sequence + 1) - token).to(tl.int32)
    length = tl.load(lengths + sequence).to(tl.int32)
    table = pages + tl.load(page_starts + sequence)
    span, active = split_span(length, fewest, splits, BLOCK_KEYS)
    if split >= active:
        return

    rows = offset + tl.arange(0, BLOCK_ROWS)[:, None]
    valid, positions = rows < count * HEADS, length - count + rows // HEADS
    last = length - count + (offset + BLOCK_ROWS - 1) // HEADS
    end = tl.minimum(tl.minimum((split + 1) * span, length), last + 1)
    offsets = tl.arange(0, BLOCK_KEYS)
    ranks, dims = tl.arange(0, BLOCK_RANK)[None, :], tl.arange(0, BLOCK_ROTARY)[None, :]
    if PDL:  # L2 is coherent, so this is harmless even for the entry that is being written
        ahead = tl.minimum(split * span + offsets, length - 1)
        first_tile = (tl.load(table + ahead // PAGE) * PAGE + ahead % PAGE) * WIDTH
        prefetch(
            cache + first_tile[:, None] + tl.minimum(tl.arange(0, 16) * 64, WIDTH - 1)[None, :]
        )
    wait_for_previous(PDL)

    first, rows = token * HEADS + offset, tl.arange(0, BLOCK_ROWS)[:, None]
    queries += first * WIDTH  # the rest of each address fits 32 bits, which saves many registers
    absorbed = tl.load(queries + rows * WIDTH + ranks, valid & (ranks < RANK), other=0.0)
    turned = tl.load(queries + rows * WIDTH + RANK + dims, valid & (dims < ROTARY), other=0.0)
    peak = tl.full([BLOCK_ROWS], NO_SCORE, tl.float32)
    mass = tl.full([BLOCK_ROWS], 1.0, tl.float32)
    acc = tl.zeros([BLOCK_ROWS, BLOCK_RANK], tl.float32)
    for tile in range(split * span, end, BLOCK_KEYS):
        at = tile + offsets
        # Not `slots * WIDTH`: Triton would take every slot for a multiple of PAGE, and so aligned.
        places = tl.load(table + at // PAGE, at < end, other=0) * (PAGE * WIDTH) + at % PAGE * WIDTH
        entries, written = cache + places[:, None], at[:, None] < end
        latents = tl.load(entries + ranks, written & (ranks < RANK), other=0)
        keys = tl.load(entries + RANK + dims, written & (dims < ROTARY), other=0)
        latents, keys = from_cache(latents, turned.dtype), from_cache(keys, turned.dtype)
        products = tl.dot(turned, tl.trans(keys), input_precision="ieee")
        products = tl.dot(absorbed, tl.trans(latents), products, input_precision="ieee")
        scores = to_scores(products, SCALE, None)
        peak, mass, acc = fold_tile(scores, latents, at[None, :] <= positions, peak, mass, acc)
    acc /= mass[:, None]
    if partials is None:
        tl.store(queries + rows * WIDTH + ranks, acc, valid & (ranks < RANK))
    else:
        first, rows = first * splits + split, rows * splits
        tl.store(partials + first * RANK + (rows * RANK + ranks), acc, valid & (ranks < RANK))
        tl.store(log_masses + first + rows, (peak + tl.log2(mass))[:, None], valid)


@kernel("fewest", "splits")
def merge_kernel(
    partials, log_masses, lengths, queries, fewest, splits,
    HEADS: tl.constexpr, RANK: tl.constexpr, WIDTH: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Average one row's splits by their masses. In a decode step, token i is sequence i."""
    row, ranks = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    index = tl.arange(0, BLOCK_SPLITS)[:, None]
    release_next(PDL)
    _, active = split_span(tl.load(lengths + row // HEADS).to(tl.int32), fewest, splits, BLOCK_KEYS)
    wait_for_previous(PDL)
    at = row * splits + index
    scores = tl.load(log_masses + at, index < active, other=NO_SCORE)
    values = tl.load(partials + at * RANK + ranks, (index < active) & (ranks < RANK), other=0.0)
    weights = tl.exp2(scores - tl.max(scores))
    merged = tl.sum(weights * values, 0) / tl.sum(weights)
    tl.store(queries + row * WIDTH + ranks, merged, ranks < RANK)


def latent_tile(
    heads: int, tokens: int, prefills: bool, element_size: int
) -> tuple[int, int, int, int]:
    """Rows and keys per tile, warps and pipeline stages."""
    if element_size > 2:
        return 16, 16, 4, 1
    if heads > 32 or (prefills and tokens > 256):
        return 64, 32, 8, 2
    if prefills:
        return (16 if tokens * heads <= 16 * SPLIT_PROGRAMS else 32), 64, 8, 2
    return (16, 32, 4, 2) if tokens <= 4 else (32 if heads > 16 else 16, 64, 8, 2)


def latent_attention(
    queries: Tensor, cache: Tensor, step: Step, rank: int, scale: float, max_batch_size: int,
    pdl: bool,
) -> None:  # fmt: skip
    """Replace each head's absorbed query with its weighted latent. Padding stays as it is.

    `queries` is contiguous, and the cache already holds this step's tokens.
    """
    (tokens, heads, width), shape = queries.shape, step.shape
    widest = max(queries.element_size(), cache.element_size())
    rows, keys, warps, stages = latent_tile(heads, tokens, shape.prefills > 0, widest)
    if shape.prefills:
        programs, fewest, splits = blocks(tokens * heads, rows) + shape.sequences - 1, 1, 1
    else:
        programs = tokens * blocks(heads, rows)
        fewest = min(MAX_SPLITS, max(1, SPLIT_PROGRAMS // programs))
        splits = max(fewest, LONG_SPLITS)
    partials = log_masses = None
    if splits > 1:
        partials = queries.new_empty((tokens, heads, splits, rank), dtype=torch.float32)
        log_masses = partials.new_empty(tokens, heads, splits)
    latent_kernel[(programs, splits)](
        queries, as_bytes(cache), *step.device[1:], partials, log_masses, shape.sequences,
        fewest, heads, rank, width - rank, cache.shape[3], scale,
        max(16, power_of_two(rank)), max(16, power_of_two(width - rank)),
        power_of_two(max_batch_size), rows, keys, num_warps=warps, num_stages=stages,
        **chained(pdl),
    )  # fmt: skip
    if splits > 1:
        block = LONG_SPLITS if splits == LONG_SPLITS else MAX_SPLITS
        columns = min(MERGE_VALUES // block, power_of_two(rank))
        merge_kernel[(tokens * heads, blocks(rank, columns))](
            partials, log_masses, step.device.lengths, queries, fewest, splits,
            heads, rank, width, keys, block, columns, **chained(pdl),
        )  # fmt: skip
