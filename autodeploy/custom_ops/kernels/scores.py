"""`score_tokens` in two passes over each row, and a look at one lane for each alternative."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.lanes import (
    TILE,
    lane_masses,
    lanes_of,
    load_logits,
    tile_tokens,
)
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import unit_stride

LOW_BITS = tl.constexpr((1 << 31) - 1)
NO_KEY = tl.constexpr(-(1 << 63) + 1)


@triton.jit
def keys_of(x, tokens):
    """Integers in the order of the logits. Of two that tie, the earlier token's is the larger."""
    bits = tl.where(x == x, x, float("inf")).to(tl.int32, bitcast=True)
    return ((bits ^ ((bits >> 31) & LOW_BITS)).to(tl.int64) << 32) | (LOW_BITS - tokens)


@triton.jit
def token_of(key):
    return LOW_BITS - (key & LOW_BITS).to(tl.int32)


@kernel("token_stride", "count")
def score_kernel(
    logits, tokens, ids, logprobs, ranks, stride, token_stride, count,
    VOCAB: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row, own = logits + index * stride, tl.load(tokens + index * token_stride)
    own_logit = load_logits(row, own, VOCAB)
    best, likelier = tl.full([LANES], NO_KEY, tl.int64), tl.zeros([LANES], tl.int32)
    for start in range(0, VOCAB, TILE * LANES):
        x = load_logits(row, tile_tokens(start, LANES), VOCAB)
        best = tl.maximum(best, tl.max(keys_of(x, tile_tokens(start, LANES)), 0))
        likelier += tl.sum((x > own_logit).to(tl.int32), 0)
    tl.store(ranks + index, tl.sum(likelier, 0) + 1)

    top = load_logits(row, token_of(tl.max(best, 0)), VOCAB)
    masses = lane_masses(row, top, 1.0, float("-inf"), float("-inf"), VOCAB, LANES)
    log_total = tl.log(tl.sum(masses, 0)) + (top - top)  # NaN unless `top` is finite
    ids, logprobs = ids + index * (count + 1), logprobs + index * (count + 1)
    tl.store(ids, own)
    tl.store(logprobs, own_logit - top - log_total)
    for place in range(1, count + 1):
        key = tl.max(best, 0)
        token = token_of(key)
        lane = token % LANES + tl.arange(0, DEPTH) * LANES
        keys = keys_of(load_logits(row, lane, VOCAB), lane)
        tl.store(ids + place, token)
        tl.store(logprobs + place, load_logits(row, token, VOCAB) - top - log_total)
        best = tl.where(best == key, tl.max(tl.where(keys < key, keys, NO_KEY), 0), best)


def score_tokens(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    logits, (rows, vocab) = unit_stride(logits), logits.shape
    ids, ranks = tokens.new_empty((rows, 1 + count)), tokens.new_empty(rows)
    logprobs = torch.empty_like(ids, dtype=torch.float32)
    score_kernel[(rows,)](
        logits, tokens, ids, logprobs, ranks, logits.stride(0), tokens.stride(0), count,
        **lanes_of(vocab),
    )  # fmt: skip
    return ids, logprobs, ranks
