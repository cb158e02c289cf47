"""Attention for packed tokens over a paged cache, with QK-norm, RoPE and the cache write."""

from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.attention import AttentionOptions, attention
from autodeploy.custom_ops.backends import BACKENDS
from autodeploy.custom_ops.registry import custom_op
from autodeploy.custom_ops.rms_norm import Norm, rms_norm
from autodeploy.custom_ops.rope import Rotation, rope
from autodeploy.custom_ops.step import Step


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
) -> Tensor:
    """Append K and V to `cache`, then attend each token to its own sequence.

    `q`, `k` and `v` are [1, tokens, heads, head_dim], and `cache` is
    [pages, 2, kv_heads, tokens_per_block, head_dim]. Padding tokens get finite, meaningless rows.
    """
    q = write_cache(q, k, v, cache, step, q_norm, k_norm, rotation)
    out = torch.zeros_like(q)
    for tokens, pages, length in step.sequences():
        keys, values = cache[pages].permute(1, 0, 3, 2, 4).flatten(1, 2)[:, None, :length]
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
) -> Tensor:
    """Normalise and rotate Q and K, store K and V, and return Q."""
    q = q if q_norm is None else rms_norm(q, q_norm)
    k = k if k_norm is None else rms_norm(k, k_norm)
    if rotation is not None:
        q, k = rope(q, rotation), rope(k, rotation)
    slots, tokens_per_block = step.device.cache_slots, cache.shape[3]
    cache[slots // tokens_per_block, :, :, slots % tokens_per_block] = torch.stack((k[0], v[0]), 1)
    return q
