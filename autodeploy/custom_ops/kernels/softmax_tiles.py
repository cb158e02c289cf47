"""What prefill and decode attention share: tiles of the cache, and the online softmax.

Scores are kept in base 2. The running state of a row is its largest score so far (`peak`), the
sum of `2 ** (score - peak)` (`mass`), and the values weighted likewise (`acc`).
"""

from typing import Any

import triton
import triton.language as tl

from autodeploy.custom_ops.attention import AttentionOptions
from autodeploy.custom_ops.kernels.cache_values import from_cache
from autodeploy.custom_ops.kernels.heads import key_offsets

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row with no visible key yet makes no NaN
LONG_SPAN = tl.constexpr(256)
WAVE_SPAN = tl.constexpr(384)


def option_arguments(options: AttentionOptions) -> dict[str, Any]:
    scale, window, chunk, softcap, slopes = options
    return {"SCALE": scale, "WINDOW": window, "CHUNK": chunk, "SOFTCAP": softcap, "SLOPES": slopes}


@triton.jit
def first_visible(positions, WINDOW: tl.constexpr, CHUNK: tl.constexpr):
    if WINDOW is not None:
        first = tl.maximum(positions - (WINDOW - 1), 0)
    elif CHUNK is not None:
        first = positions - positions % CHUNK
    else:
        first = positions * 0
    return first


@triton.jit
def split_span(keys, fewest, most, BLOCK_KEYS: tl.constexpr):
    """The keys for each split, in whole tiles, and how many splits then have any.

    `fewest` splits fill the GPU. A long sequence gets more, or the step would wait for it alone.
    If one fills it, programs run in waves, and the step ends soonest if the last are the shortest:
    so spans are long and leave a short rest, and the scheduler puts long sequences first.
    """
    splits = tl.maximum(fewest, tl.minimum(most, tl.cdiv(keys, LONG_SPAN)))
    shortest = tl.where(fewest == 1, WAVE_SPAN // BLOCK_KEYS, 1)
    span = tl.maximum(tl.cdiv(keys, splits * BLOCK_KEYS), shortest) * BLOCK_KEYS
    return span, tl.maximum(tl.cdiv(keys, span), 1)


@triton.jit
def to_scores(products, SCALE: tl.constexpr, SOFTCAP: tl.constexpr):
    if SOFTCAP is None:
        scores = products * (SCALE * LOG2_E)
    else:  # tanh(u) is 2 * sigmoid(2u) - 1
        scores = (2 * tl.sigmoid(products * (2 * SCALE / SOFTCAP)) - 1) * (SOFTCAP * LOG2_E)
    return scores


@triton.jit
def load_tile(
    cache, table, head, positions, end, MASKED: tl.constexpr,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Keys and values [positions, BLOCK_D] as they are cached; with MASKED, zero from `end` on."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    mask = dims < HEAD_DIM
    if MASKED:
        mask &= positions[:, None] < end
        pages = tl.load(table + positions // PAGE, positions < end, other=0)
    else:
        pages = tl.load(table + positions // PAGE)
    keys = cache + key_offsets(pages, positions, head, KV_HEADS, PAGE, HEAD_DIM)[:, None] + dims
    values = keys + KV_HEADS * PAGE * HEAD_DIM
    return tl.load(keys, mask, other=0), tl.load(values, mask, other=0)


@triton.jit
def attend_tile(
    queries, keys, values, visible, peak, mass, acc, heads, distances,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, SLOPES: tl.constexpr,
):  # fmt: skip
    keys, values = from_cache(keys, queries.dtype), from_cache(values, queries.dtype)
    scores = to_scores(tl.dot(queries, tl.trans(keys), input_precision="ieee"), SCALE, SOFTCAP)
    if SLOPES is not None:
        slopes = heads * 0.0
        for head in tl.static_range(len(SLOPES)):
            slopes = tl.where(heads == head, SLOPES[head] * LOG2_E, slopes)
        scores -= slopes * distances
    return fold_tile(scores, values, visible, peak, mass, acc)


@triton.jit
def fold_tile(scores, values, visible, peak, mass, acc):
    """Fold one tile into the running state. `visible` may be None if every key is."""
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
    return new_peak, mass * decay + tl.sum(weights, 1), acc
