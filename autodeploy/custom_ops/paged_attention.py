"""Attention for packed tokens over a paged cache, with QK-norm, RoPE and the cache write."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops.attention import AttentionOptions, attention
from autodeploy.custom_ops.backends import BACKENDS
from autodeploy.custom_ops.registry import custom_op
from autodeploy.custom_ops.rms_norm import Norm, rms_norm
from autodeploy.custom_ops.rope import Rotation, rope
from autodeploy.custom_ops.step import Step
from autodeploy.formats.codes import E4M3, e4m3_values, to_e4m3


class AttentionSite(NamedTuple):
    """One call of attention in a graph. Each has a cache of its own."""

    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    cache_dtype: torch.dtype
    options: AttentionOptions

    def page_shape(self, tokens_per_block: int) -> tuple[int, int, int, int]:
        return 2, self.kv_heads, tokens_per_block, self.head_dim


@custom_op(*BACKENDS, fake=lambda args: args["q"].new_empty(args["q"].shape))
def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    step: Step,
    options: AttentionOptions,
    sinks: Tensor | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    rotation: Rotation | None = None,
    cache_scales: Tensor | None = None,
    table: int = 0,
) -> Tensor:
    """Append K and V to `cache`, then attend each token to its own sequence.

    `q`, `k` and `v` are [1, tokens, heads, head_dim], and `cache` is
    [pages, 2, kv_heads, tokens_per_block, head_dim]. Padding tokens get finite, meaningless rows.
    With `cache_scales` [2, kv_heads], the cache holds K and V divided by them. `table` says
    which of the step's block tables leads to its pages.
    """
    step = step.through(table)
    q = write_cache(q, k, v, cache, step, q_norm, k_norm, rotation, cache_scales)
    out = torch.zeros_like(q)
    for tokens, pages, length in step.sequences():
        entries = from_cache(cache[pages], q.dtype)
        entries = entries if cache_scales is None else entries * cache_scales[..., None, None]
        keys, values = entries.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, None, :length]
        cached = np.array(length - (tokens.stop - tokens.start))
        # What no query sees may be on a page that was given back, and hold NaN.
        values[:, : options.first_visible(cached)] = 0
        out[:, tokens] = attention(q[:, tokens], keys, values, options, sinks)
    return out


def write_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    step: Step,
    q_norm: Norm | None,
    k_norm: Norm | None,
    rotation: Rotation | None,
    cache_scales: Tensor | None,
) -> Tensor:
    """Normalise and rotate Q and K, store K and V, and return Q."""
    q = q if q_norm is None else rms_norm(q, q_norm)
    k = k if k_norm is None else rms_norm(k, k_norm)
    if rotation is not None:
        q, k = rope(q, rotation), rope(k, rotation)
    slots, tokens_per_block = step.device.cache_slots, cache.shape[3]
    entries = torch.stack((k[0], v[0]), 1)
    entries = entries if cache_scales is None else entries / cache_scales[..., None]
    cache[slots // tokens_per_block, :, :, slots % tokens_per_block] = to_cache(entries, cache)
    return q


def to_cache(x: Tensor, cache: Tensor) -> Tensor:
    return to_e4m3(x) if cache.dtype == E4M3 else x.to(cache.dtype)


def from_cache(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (e4m3_values(x) if x.dtype == E4M3 and x.is_cpu else x).to(dtype)


def scale_heads(x: Tensor, cache_scales: Tensor | None, plane: int) -> Tensor:
    """`x` [..., heads, head_dim] times K's or V's scale for each head's KV head.

    Scaling the queries and the output spares a backend from scaling all that is cached.
    """
    if cache_scales is None:
        return x
    by_kv_head = x.unflatten(-2, (cache_scales.shape[1], -1))
    return (by_kv_head * cache_scales[plane, :, None, None]).to(x.dtype).flatten(-3, -2)
