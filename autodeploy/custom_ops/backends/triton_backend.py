"""Paged attention on our own Triton kernels."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.attention import AttentionOptions
from autodeploy.custom_ops.backends.long_prompts import (
    LongPrompt,
    find_long_prompts,
    sdpa_fits,
    without_last,
)
from autodeploy.custom_ops.backends.planner import BasePlanner
from autodeploy.custom_ops.kernels.decode_attention import decode_attention
from autodeploy.custom_ops.kernels.fp8 import as_bytes
from autodeploy.custom_ops.kernels.heads import cache_arguments, head_arguments, write_cache
from autodeploy.custom_ops.kernels.join import join_heads
from autodeploy.custom_ops.kernels.latent_attention import latent_attention
from autodeploy.custom_ops.kernels.latent_heads import absorb_keys, absorb_values, write_latents
from autodeploy.custom_ops.kernels.prefill_attention import prefill_attention
from autodeploy.custom_ops.kernels.rows import dense, lookup
from autodeploy.custom_ops.paged_attention import from_cache, scale_heads
from autodeploy.custom_ops.paged_mla_attention import expand, head_sizes
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.custom_ops.rope import Rotation
from autodeploy.custom_ops.step import Step, StepShape
from autodeploy.formats import Matrix


class Plan(NamedTuple):
    """The kernels find their own work from the step's metadata, so there is little to plan."""

    arrivals: Tensor  # counts the finished splits of each decode; the kernel leaves it at zero
    max_batch_size: int
    long_prompts: list[LongPrompt]


class Planner(BasePlanner):
    @cached_property
    def _arrivals(self) -> Tensor:
        heads = max((site.heads for site in self.sites), default=1)
        return torch.zeros(self.max_batch_size * heads, dtype=torch.int32, device=self.device)

    def can_capture(self, shape: StepShape) -> bool:
        return True

    def plan(self, step: Step, captured: bool) -> Plan:
        return Plan(
            self._arrivals, self.max_batch_size, [] if captured else find_long_prompts(step)
        )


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
    pdl: bool = False,
) -> Tensor:
    step = step.through(table)
    heads, plan = head_arguments(q, k, v, cache, q_norm, k_norm, rotation, cache_scales), step.plan
    sinks = None if sinks is None else sinks.contiguous()
    out = q.new_empty(q.shape)
    if step.shape.prefills:
        # The finished Q goes into `out`, where each tile is replaced by its own result.
        write_cache(heads, step, out, pdl)
        long_prompts = plan.long_prompts if sdpa_fits(q, options, sinks) else []
        for prompt in long_prompts:
            keys, values = from_cache(_gather(cache, prompt.slots), q.dtype).unbind(1)
            attended = prompt.attend(out[0, prompt.tokens], keys, values, options.scale)
            out = _placed(scale_heads(attended, cache_scales, 1), prompt.tokens, out[0])[None]
        if (rest := without_last(step, len(long_prompts))).shape.prefills:
            layout = cache_arguments(q.shape[2], cache, cache_scales)
            prefill_attention(out, layout, rest, options, sinks, plan.max_batch_size, pdl)
    if step.shape.decodes:
        decode_attention(heads, step, options, sinks, plan.arrivals, out, pdl)
    return out


def _gather(cache: Tensor, slots: Tensor) -> Tensor:
    """Keys and values [slots, 2, kv_heads, head_dim]."""
    _, _, heads, size, width = cache.shape
    within = torch.arange(0, 2 * heads * size, size, device=slots.device).view(2, heads)
    rows = (slots // size * (2 * heads * size) + slots % size)[:, None, None] + within
    return lookup(as_bytes(cache).view(-1, width), rows).view(cache.dtype)


def _placed(part: Tensor, tokens: slice, out: Tensor) -> Tensor:
    """`out` with `part` at `tokens`. Nothing is copied if that is all of it."""
    if len(part) == len(out):
        return part.contiguous()
    out[tokens] = part
    return out


def paged_mla_attention(
    q: Tensor,
    latent: Tensor,
    key: Tensor,
    expansion: Matrix,
    cache: Tensor,
    step: Step,
    scale: float,
    norm: Norm | None = None,
    rotation: Rotation | None = None,
    pdl: bool = False,
) -> Tensor:
    (plain, value_size), rank = head_sizes(expansion, q, key), latent.shape[-1]
    queries = write_latents(q, latent, key, cache, step, norm, rotation, pdl)
    out = q.new_empty(*q.shape[1:3], value_size)

    # Absorbing takes two or three times the arithmetic, so a long prompt is expanded instead.
    long_prompts = step.plan.long_prompts if sdpa_fits(q, AttentionOptions(scale), None) else []
    for prompt in long_prompts:
        entries = cache.view(-1, cache.shape[-1])[prompt.slots]
        *key_parts, values = expand(entries, dense(expansion), q)
        turned = join_heads(q[0, prompt.tokens, :, :plain], queries[prompt.tokens, :, rank:])
        out = _placed(
            prompt.attend(turned, join_heads(*key_parts), values, scale), prompt.tokens, out
        )

    rest = without_last(step, len(long_prompts))
    if tokens := rest.shape.tokens:
        queries = queries[:tokens]
        absorb_keys(q[0, :tokens, :, :plain], expansion, queries[..., :rank], pdl)
        latent_attention(queries, cache, rest, rank, scale, step.plan.max_batch_size, pdl)
        absorb_values(queries[..., :rank], expansion, out[:tokens], pdl)
    return out[None]
