"""Paged attention on FlashInfer's FA2 kernels, after our own kernel for the cache write."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import flashinfer
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.attention import AttentionOptions
from autodeploy.custom_ops.backends.chunks import visible_pages
from autodeploy.custom_ops.backends.planner import BasePlanner, Site
from autodeploy.custom_ops.kernels.heads import head_arguments, write_cache
from autodeploy.custom_ops.kernels.latent_heads import absorb_keys, absorb_values, write_latents
from autodeploy.custom_ops.kernels.layout import power_of_two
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
        if isinstance(site, LatentSite):
            metadata = flashinfer.mla.MLAPlanMetadata.csr(query_starts, page_starts, pages, lengths)
            wrapper.plan(
                metadata=metadata, num_heads=_padded(site.heads), head_dim_ckv=site.rank,
                head_dim_kpe=site.rotary, page_size=size, causal=True, sm_scale=options.scale,
                q_data_type=site.dtype, kv_data_type=site.cache_dtype,
            )  # fmt: skip
            return
        pages = pages.to(self.device, non_blocking=True)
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


def _padded(heads: int) -> int:
    """The MLA kernel can miss a key of a token whose heads straddle two of its tiles."""
    return power_of_two(heads)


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
    heads, rank = q.shape[2], latent.shape[-1]
    absorb_keys(q[0, ..., :plain], expansion, queries[..., :rank], pdl=False)
    if missing := _padded(heads) - heads:
        queries = F.pad(queries, (0, 0, 0, missing))
    site = LatentSite(heads, rank, key.shape[-1], q.dtype, cache.dtype, AttentionOptions(scale))
    scales = {"ckv_scale": 1.0, "kpe_scale": 1.0} if cache.dtype == E4M3 else {}
    mixed = step.plan[site].run(query=queries, kv_cache=cache[:, 0, 0], **scales)[:, :heads]
    out = q.new_empty(*q.shape[1:3], value_size)
    absorb_values(mixed, expansion, out, pdl=False)
    return out[None]
