"""Paged attention on FlashInfer's FA2 kernels, after our own kernel for the cache write."""

import math
from functools import cached_property
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops.attention import AttentionOptions
from autodeploy.custom_ops.backends.chunks import split_chunks
from autodeploy.custom_ops.backends.planner import BasePlanner
from autodeploy.custom_ops.kernels.heads import head_arguments, write_cache
from autodeploy.custom_ops.paged_attention import AttentionSite
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.custom_ops.rope import Rotation
from autodeploy.custom_ops.step import Step, StepShape

WORKSPACE_BYTES = 256 << 20


class Planner(BasePlanner):
    """Each kind of site has a FlashInfer wrapper for each CUDA graph, and one for other steps."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._wrappers: dict[tuple[AttentionSite, int | None], Any] = {}
        self._planned = torch.cuda.Event()
        self._pages: dict[AttentionSite, Tensor] = {}

    @cached_property
    def _workspace(self) -> Tensor:
        return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=self.device)

    def can_capture(self, shape: StepShape) -> bool:
        return not shape.prefills

    def plan(self, step: Step, captured: bool) -> dict[AttentionSite, Any]:
        # A wrapper uploads its plan from one pinned buffer, which the last step may still need.
        self._planned.synchronize()
        plans = {site: self._plan_site(site, step, captured) for site in self.sites}
        self._planned.record()
        return plans

    def _plan_site(self, site: AttentionSite, step: Step, captured: bool) -> Any:
        options, size = site.options, self.tokens_per_block
        host = step.host if options.chunk is None else split_chunks(step.host, options.chunk, size)
        query_starts, page_starts, pages, last_page_lengths = (
            torch.from_numpy(array.astype(np.int32)).pin_memory()
            for array in (
                host.query_starts,
                host.page_starts,
                host.pages,
                (host.lengths - 1) % size + 1,
            )
        )
        key = site, step.shape.sequences if captured else None
        if key not in self._wrappers:
            self._wrappers[key] = self._new_wrapper(site, step, captured)
        self._wrappers[key].plan(
            *(() if captured else (query_starts,)),
            page_starts,
            pages.to(self.device, non_blocking=True),
            last_page_lengths,
            site.heads,
            site.kv_heads,
            site.head_dim,
            size,
            sm_scale=options.scale,
            window_left=-1 if options.window is None else options.window - 1,
            logits_soft_cap=options.softcap,
            q_data_type=site.dtype,
            **({} if captured else {"causal": True}),
        )
        return self._wrappers[key]

    def _new_wrapper(self, site: AttentionSite, step: Step, captured: bool) -> Any:
        if not captured:
            return flashinfer.BatchPrefillWithPagedKVCacheWrapper(
                self._workspace, "HND", backend="fa2"
            )
        if site not in self._pages:  # graphs run one at a time, so they can share it
            self._pages[site] = step.device.pages.int()
        return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace,
            "HND",
            use_cuda_graph=True,
            use_tensor_cores=True,
            paged_kv_indptr_buffer=step.device.page_starts.int(),
            paged_kv_indices_buffer=self._pages[site],
            paged_kv_last_page_len_buffer=step.device.lengths.int(),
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
) -> Tensor:
    queries = q.new_empty(q.shape)
    write_cache(head_arguments(q, k, v, cache, q_norm, k_norm, rotation), cache, step, queries)
    wrapper = step.plan[AttentionSite(q.shape[2], k.shape[2], q.shape[3], q.dtype, options)]
    if sinks is None:
        return wrapper.run(queries[0], cache)[None]
    # A sink only enlarges the softmax's denominator, whose base-2 logarithm FlashInfer returns.
    out, log2_denominator = wrapper.run(queries[0], cache, return_lse=True)
    share = torch.sigmoid(log2_denominator * math.log(2) - sinks)
    return (out * share[..., None]).to(q.dtype)[None]
