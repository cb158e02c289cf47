"""Paged attention on our own Triton kernels."""

from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.attention import AttentionOptions
from autodeploy.custom_ops.backends.long_prompts import (
    LongPrompt,
    find_long_prompts,
    sdpa_fits,
    without_last,
)
from autodeploy.custom_ops.backends.planner import BasePlanner
from autodeploy.custom_ops.kernels.decode_attention import SPLIT_PROGRAMS, decode_attention
from autodeploy.custom_ops.kernels.heads import head_arguments, write_cache
from autodeploy.custom_ops.kernels.latent_attention import latent_attention
from autodeploy.custom_ops.kernels.latent_heads import head_products, write_latents
from autodeploy.custom_ops.kernels.prefill_attention import prefill_attention
from autodeploy.custom_ops.paged_mla_attention import split_expansion
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.custom_ops.rope import Rotation
from autodeploy.custom_ops.step import Step, StepShape


class Plan(NamedTuple):
    """The kernels find their own work from the step's metadata, so there is little to plan."""

    arrivals: Tensor  # counts the finished splits of each decode; the kernel leaves it at zero
    max_batch_size: int
    long_prompts: list[LongPrompt]


class Planner(BasePlanner):
    @cached_property
    def _arrivals(self) -> Tensor:
        return torch.zeros(SPLIT_PROGRAMS, dtype=torch.int32, device=self.device)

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
    pdl: bool = False,
) -> Tensor:
    heads, plan = head_arguments(q, k, v, cache, q_norm, k_norm, rotation), step.plan
    sinks = None if sinks is None else sinks.contiguous()
    out = q.new_empty(q.shape)
    if step.shape.prefills:
        # The finished Q goes into `out`, where each tile is replaced by its own result.
        write_cache(heads, cache, step, out, pdl)
        long_prompts = plan.long_prompts if sdpa_fits(q, options, sinks) else []
        for prompt in long_prompts:
            size = cache.shape[3]
            keys, values = cache[prompt.slots // size, :, :, prompt.slots % size].unbind(1)
            out[0, prompt.tokens] = prompt.attend(
                out[0, prompt.tokens], keys, values, options.scale
            )
        if (rest := without_last(step, len(long_prompts))).shape.prefills:
            prefill_attention(out, cache, rest, options, sinks, plan.max_batch_size, pdl)
    if step.shape.decodes:
        decode_attention(heads, cache, step, options, sinks, plan.arrivals, out, pdl)
    return out


def paged_mla_attention(
    q: Tensor,
    latent: Tensor,
    key: Tensor,
    expansion: Tensor,
    cache: Tensor,
    step: Step,
    scale: float,
    norm: Norm | None = None,
    rotation: Rotation | None = None,
    pdl: bool = False,
) -> Tensor:
    for_keys, for_values = split_expansion(expansion, q, key)
    heads, plain, rank = for_keys.shape
    queries = write_latents(q, latent, key, cache, step, norm, rotation, pdl)
    out = q.new_empty(*q.shape[1:3], for_values.shape[1])

    # Absorbing takes two or three times the arithmetic, so a long prompt is expanded instead.
    long_prompts = step.plan.long_prompts if sdpa_fits(q, AttentionOptions(scale), None) else []
    for prompt in long_prompts:
        entries = cache.view(-1, cache.shape[-1])[prompt.slots]
        expanded = F.linear(entries[:, :rank], expansion).unflatten(1, (heads, -1))
        keys = torch.cat((expanded[..., :plain], entries[:, None, rank:].expand(-1, heads, -1)), -1)
        turned = torch.cat((q[0, prompt.tokens, :, :plain], queries[prompt.tokens, :, rank:]), -1)
        out[prompt.tokens] = prompt.attend(turned, keys, expanded[..., plain:], scale)

    rest = without_last(step, len(long_prompts))
    if tokens := rest.shape.tokens:
        queries = queries[:tokens]
        head_products(q[0, :tokens, :, :plain], for_keys, queries[..., :rank], pdl)
        mixed = latent_attention(queries, cache, rest, rank, scale, step.plan.max_batch_size, pdl)
        head_products(mixed, for_values.mT, out[:tokens], pdl)
    return out[None]
