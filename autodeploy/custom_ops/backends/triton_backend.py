"""Paged attention on our own Triton kernels. A decode step is one launch."""

from functools import cached_property

import torch
from torch import Tensor

from autodeploy.custom_ops.attention import AttentionOptions
from autodeploy.custom_ops.backends.planner import BasePlanner
from autodeploy.custom_ops.kernels.decode_attention import SPLIT_PROGRAMS, decode_attention
from autodeploy.custom_ops.kernels.heads import head_arguments, write_cache
from autodeploy.custom_ops.kernels.latent_attention import latent_attention
from autodeploy.custom_ops.kernels.latent_heads import absorbed_queries, head_products
from autodeploy.custom_ops.kernels.prefill_attention import prefill_attention
from autodeploy.custom_ops.paged_mla_attention import split_expansion
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.custom_ops.rope import Rotation
from autodeploy.custom_ops.step import Step, StepShape


class Planner(BasePlanner):
    """The kernels find their own work from the step's metadata, so there is nothing to plan."""

    @cached_property
    def arrivals(self) -> Tensor:
        """Counts the finished splits of each decode. The kernel leaves it at zero."""
        return torch.zeros(SPLIT_PROGRAMS, dtype=torch.int32, device=self.device)

    def can_capture(self, shape: StepShape) -> bool:
        return True

    def plan(self, step: Step, captured: bool) -> "Planner":
        return self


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
    heads = head_arguments(q, k, v, cache, q_norm, k_norm, rotation)
    sinks = None if sinks is None else sinks.contiguous()
    out = q.new_empty(q.shape)
    if step.shape.prefills:
        # The finished Q goes into `out`, where each tile is replaced by its own result.
        write_cache(heads, cache, step, out, pdl)
        prefill_attention(out, cache, step, options, sinks, step.plan.max_batch_size, pdl)
    if step.shape.decodes:
        decode_attention(heads, cache, step, options, sinks, step.plan.arrivals, out, pdl)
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
    queries = absorbed_queries(q, latent, key, for_keys, cache, step, norm, rotation, pdl)
    rank, max_batch_size = latent.shape[-1], step.plan.max_batch_size
    mixed = latent_attention(queries, cache, step, rank, scale, max_batch_size, pdl)
    out = q.new_empty(*q.shape[1:3], for_values.shape[1])
    return head_products(mixed, for_values.mT, out, pdl)[None]
