"""Paged attention in plain torch, batched across requests. It runs anywhere."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.attention import AttentionOptions, masked_attention
from autodeploy.custom_ops.backends.planner import BasePlanner, Site
from autodeploy.custom_ops.paged_attention import from_cache, scale_heads, write_cache
from autodeploy.custom_ops.paged_mla_attention import head_sizes, split_expansion, write_latents
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.custom_ops.rope import Rotation
from autodeploy.custom_ops.step import Paging, Step, StepShape
from autodeploy.custom_ops.weights import dense
from autodeploy.formats import Matrix

GROUP_KEYS = 8192  # bounds the keys gathered at once, unless one sequence has more
QUERY_BLOCK = 256  # bounds the scores held at once, and skips most of the masked triangle


class Group(NamedTuple):
    """Queries that attend in one call: B sequences with Q queries and up to K keys each."""

    tokens: Tensor  # [B, Q] rows of the step
    key_rows: Tensor  # [B, kv_heads, K] rows of the cache seen as [-1, head_dim]
    mask: Tensor  # [B, 1, Q, K]


class Planner(BasePlanner):
    def can_capture(self, shape: StepShape) -> bool:
        return False

    def plan(self, step: Step, captured: bool) -> dict[object, list[Group]]:
        return {
            (site.page_shape(self.tokens_per_block), site.options): [
                self._group(site, step.host, *members) for members in _batches(step.host)
            ]
            for site in self.sites
        }

    def _group(
        self, site: Site, host: Paging[np.ndarray], owners: np.ndarray, tokens: np.ndarray
    ) -> Group:
        planes, kv_heads, size, _ = site.page_shape(self.tokens_per_block)
        queries = tokens + (host.lengths[owners] - host.query_starts[owners + 1])[:, None]
        first, last = site.options.first_visible(queries[:, :1]), queries[:, -1:]
        keys = first + np.arange((last - first).max() + 1)
        written = np.minimum(keys, last)  # masked keys repeat the last: free slots may hold NaN
        pages = host.pages[host.page_starts[owners, None] + written // size]
        rows = pages * (planes * kv_heads * size) + written % size
        rows = rows[:, None] + np.arange(kv_heads)[:, None] * size

        def upload(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(self.device)

        mask = site.options.visible(upload(queries), upload(keys))
        return Group(upload(tokens), upload(rows), mask[:, None])


def _batches(host: Paging[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (sequences, tokens): decodes of similar length together, and prefills in blocks."""
    counts = np.diff(host.query_starts)
    decodes = np.flatnonzero(counts == 1)
    classes = np.ceil(np.log2(host.lengths[decodes].clip(64)))  # padding at most doubles the work
    for length_class in np.unique(classes):
        members, most = decodes[classes == length_class], max(1, GROUP_KEYS >> int(length_class))
        for owners in np.split(members, range(most, len(members), most)):
            yield owners, host.query_starts[owners, None]
    for owner in np.flatnonzero(counts > 1):
        tokens = np.arange(host.query_starts[owner], host.query_starts[owner + 1])
        for start in range(0, len(tokens), QUERY_BLOCK):
            yield np.array([owner]), tokens[None, start : start + QUERY_BLOCK]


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
    q = write_cache(q, k, v, cache, step, q_norm, k_norm, rotation, cache_scales)[0]
    q = scale_heads(q, cache_scales, 0)
    out = q.new_zeros(q.shape)
    _, _, kv_heads, size, head_dim = cache.shape
    key_table = cache.view(-1, head_dim)
    value_table = key_table[kv_heads * size :]
    for tokens, key_rows, mask in step.plan[cache.shape[1:], options]:
        queries = q[tokens].transpose(1, 2)
        keys, values = (
            from_cache(F.embedding(key_rows, rows), q.dtype) for rows in (key_table, value_table)
        )
        if sinks is None and options.softcap is None and options.slopes is None:
            attended = F.scaled_dot_product_attention(
                queries, keys, values, mask, scale=options.scale, enable_gqa=True
            )
        else:
            attended = masked_attention(queries, keys, values, mask, options, sinks)
        out[tokens] = attended.transpose(1, 2)
    return scale_heads(out, cache_scales, 1)[None]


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
    (plain, _), rank = head_sizes(expansion, q, key), latent.shape[-1]
    for_keys, for_values = split_expansion(dense(expansion), q.shape[2], plain)
    q = write_latents(q, latent, key, cache, step, norm, rotation)[0]
    q = torch.cat((torch.einsum("thp,hpr->thr", q[..., :plain], for_keys), q[..., plain:]), -1)
    mixed = q.new_zeros(*q.shape[:2], rank)
    for tokens, key_rows, mask in step.plan[cache.shape[1:], AttentionOptions(scale)]:
        entries = from_cache(F.embedding(key_rows, cache.view(-1, cache.shape[-1])), q.dtype)
        attended = F.scaled_dot_product_attention(  # its fast path needs V as wide as K
            q[tokens].transpose(1, 2), entries, entries, mask, scale=scale, enable_gqa=True
        )
        mixed[tokens] = attended.transpose(1, 2)[..., :rank]
    return torch.einsum("thr,hvr->thv", mixed, for_values)[None]
