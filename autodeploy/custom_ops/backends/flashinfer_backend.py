"""Paged attention on FlashInfer's FA2 kernels, after our own kernel for the cache write."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import flashinfer
import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops.attention import AttentionOptions
from autodeploy.custom_ops.backends.chunks import visible_pages
from autodeploy.custom_ops.backends.planner import BasePlanner, Site
from autodeploy.custom_ops.kernels.heads import head_arguments, write_cache
from autodeploy.custom_ops.kernels.latent_heads import absorb_keys, absorb_values, write_latents
from autodeploy.custom_ops.paged_attention import AttentionSite, scale_heads
from autodeploy.custom_ops.paged_mla_attention import LatentSite, head_sizes
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.custom_ops.rope import Rotation
from autodeploy.custom_ops.step import Paging, Step, StepShape
from autodeploy.formats import Matrix
from autodeploy.formats.codes import E4M3

WORKSPACE_BYTES = 256 << 20


class Planner(BasePlanner):
    """Each kind of site has a FlashInfer wrapper for each CUDA graph, and one for other steps."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._wrappers: dict[tuple[Site, int | None], Any] = {}
        self._planned = torch.cuda.Event()
        self._pages: dict[Site, Tensor] = {}

    @cached_property
    def _workspace(self) -> Tensor:
        return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=self.device)

    def beside(self, sites: Sequence[Site]) -> Self:
        other = super().beside(sites)
        other._workspace = self._workspace
        return other

    def can_capture(self, shape: StepShape) -> bool:
        return not shape.prefills

    def plan(self, step: Step, captured: bool) -> dict[Site, Any]:
        # A wrapper uploads its plan from one pinned buffer, which the last step may still need.
        self._planned.synchronize()
        plans = {}
        for site in self.sites:
            key = site, step.shape.sequences if captured else None
            if key not in self._wrappers:
                self._wrappers[key] = self._new_wrapper(site, step, captured)
            plans[site] = self._wrappers[key]
            self._plan_site(plans[site], site, step.host, captured)
        self._planned.record()
        return plans

    def _plan_site(
        self, wrapper: Any, site: Site, host: Paging[np.ndarray], captured: bool
    ) -> None:
        options, size = site.options, self.tokens_per_block
        host = visible_pages(host, options, size)
        query_starts, lengths, page_starts, pages = (
            torch.from_numpy(array.astype(np.int32)).pin_memory() for array in host[1:]
        )
        pages = pages.to(self.device, non_blocking=True)
        if isinstance(site, LatentSite):
            wrapper.plan(
                query_starts, page_starts, pages, lengths, site.heads, site.rank, site.rotary, size,
                True, options.scale, site.dtype, site.cache_dtype,
            )  # fmt: skip
            return
        last_page_lengths = ((lengths - 1) % size + 1).pin_memory()
        layout = page_starts, pages, last_page_lengths, *site[:3], size
        features = {
            "sm_scale": options.scale,
            "window_left": -1 if options.window is None else options.window - 1,
            "logits_soft_cap": options.softcap,
            "q_data_type": site.dtype,
            "kv_data_type": site.cache_dtype,
        }
        if captured:
            wrapper.plan(*layout, **features)
        else:
            wrapper.plan(query_starts, *layout, causal=True, **features)

    def _new_wrapper(self, site: Site, step: Step, captured: bool) -> Any:
        query_starts = lengths = page_starts = pages = None
        if captured:  # buffers that keep their addresses
            query_starts, lengths, page_starts = (field.int() for field in step.device[1:4])
            if site not in self._pages:  # graphs run one at a time, so they can share this one
                self._pages[site] = step.device.pages.int()
            pages = self._pages[site]
        if isinstance(site, LatentSite):
            return flashinfer.mla.BatchMLAPagedAttentionWrapper(
                self._workspace, captured, query_starts, page_starts, pages, lengths, backend="fa2"
            )
        if not captured:
            return flashinfer.BatchPrefillWithPagedKVCacheWrapper(
                self._workspace, "HND", backend="fa2"
            )
        return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace,
            "HND",
            use_cuda_graph=True,
            use_tensor_cores=True,
            paged_kv_indptr_buffer=page_starts,
            paged_kv_indices_buffer=pages,
            paged_kv_last_page_len_buffer=lengths,
            backend="fa2",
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
) -> Tensor:
    step = step.through(table)
    queries = q.new_empty(q.shape)
    heads = head_arguments(q, k, v, cache, q_norm, k_norm, rotation, cache_scales)
    write_cache(heads, step, queries)
    site = AttentionSite(q.shape[2], k.shape[2], q.shape[3], q.dtype, cache.dtype, options)
    wrapper = step.plan[site]
    if sinks is None:
        return scale_heads(wrapper.run(queries[0], cache), cache_scales, 1)[None]
    # A sink only enlarges the softmax's denominator, whose base-2 logarithm FlashInfer returns.
    out, log2_denominator = wrapper.run(queries[0], cache, return_lse=True)
    share = torch.sigmoid(log2_denominator * math.log(2) - sinks)
    return scale_heads(out * share[..., None], cache_scales, 1).to(q.dtype)[None]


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
) -> Tensor:
    plain, value_size = head_sizes(expansion, q, key)
    queries = write_latents(q, latent, key, cache, step, norm, rotation)
    sizes = latent.shape[-1], key.shape[-1]
    absorb_keys(q[0, ..., :plain], expansion, queries[..., : sizes[0]], pdl=False)
    site = LatentSite(q.shape[2], *sizes, q.dtype, cache.dtype, AttentionOptions(scale))
    wrapper = step.plan[site]
    scales = {"ckv_scale": 1.0, "kpe_scale": 1.0} if cache.dtype == E4M3 else {}
    mixed = wrapper.run(*queries.split(sizes, -1), *cache[:, 0, 0].split(sizes, -1), **scales)
    out = q.new_empty(*q.shape[1:3], value_size)
    absorb_values(mixed, expansion, out, pdl=False)
    return out[None]
