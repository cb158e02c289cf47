"""Multi-head latent attention (MLA) over a paged cache of latents and rotary keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.attention import AttentionOptions, attention
from autodeploy.custom_ops.backends import MLA_BACKENDS
from autodeploy.custom_ops.paged_attention import from_cache, to_cache
from autodeploy.custom_ops.registry import Arguments, Scratch, custom_op
from autodeploy.custom_ops.rms_norm import Norm, rms_norm
from autodeploy.custom_ops.rope import Rotation, rope
from autodeploy.custom_ops.step import Step
from autodeploy.custom_ops.weights import multiply
from autodeploy.formats import Matrix


class LatentSite(NamedTuple):
    """One call of MLA in a graph."""

    heads: int
    rank: int  # of the latent
    rotary: int
    dtype: torch.dtype
    cache_dtype: torch.dtype
    options: AttentionOptions  # only its scale is ever set

    def page_shape(self, tokens_per_block: int) -> tuple[int, int, int, int]:
        """One plane and one head, where ordinary attention has K and V for each KV head."""
        return 1, 1, tokens_per_block, self.rank + self.rotary


def _fake(args: Arguments) -> Tensor:
    q = args["q"]
    return q.new_empty(*q.shape[:3], head_sizes(args["expansion"], q, args["key"])[1])


def _scratch(args: Arguments) -> Scratch:
    """Absorbed queries and outputs, or a long prompt's expanded Q, K and V."""
    return Scratch(3 * args["q"].shape[2] * args["cache"].shape[-1] * args["q"].dtype.itemsize)


@custom_op(*MLA_BACKENDS, fake=_fake, scratch=_scratch)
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
    """Append `latent` [1, tokens, rank] and `key` [1, tokens, 1, rotary] to `cache`, and attend.

    `expansion` [heads * (plain + value), rank] turns a latent into each head's plain key and its
    value. A head of `q` has `plain` values and then `rotary`. `norm` applies to the latent, and
    `rotation` to `key` and to the end of `q`. Backends absorb `expansion` into the queries and
    the output instead of applying it to the cache.
    """
    q = write_latents(q, latent, key, cache, step, norm, rotation)
    out = q.new_zeros(*q.shape[:3], head_sizes(expansion, q, key)[1])
    for tokens, pages, length in step.sequences():
        *key_parts, values = expand(cache[pages].flatten(0, -2)[:length], expansion, q)
        keys = torch.cat(key_parts, -1)
        out[:, tokens] = attention(q[:, tokens], keys[None], values[None], AttentionOptions(scale))
    return out


def expand(entries: Tensor, expansion: Matrix, q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Plain keys, rotary keys and values, each [tokens, heads, width], from rows of the cache."""
    (_, _, heads, width), rank = q.shape, expansion.shape[1]
    latents, rotary = from_cache(entries, q.dtype).tensor_split([rank], -1)
    expanded = multiply(latents, expansion, None).unflatten(1, (heads, -1))
    plain, values = expanded.tensor_split([width - rotary.shape[-1]], -1)
    return plain, rotary[:, None].expand(-1, heads, -1), values


def write_latents(
    q: Tensor,
    latent: Tensor,
    key: Tensor,
    cache: Tensor,
    step: Step,
    norm: Norm | None,
    rotation: Rotation | None,
) -> Tensor:
    """Normalise and rotate, store the latent and the key, and return Q."""
    latent = latent if norm is None else rms_norm(latent, norm)
    if rotation is not None:
        plain = q.shape[3] - key.shape[3]
        q = torch.cat((q[..., :plain], rope(q[..., plain:], rotation)), -1)
        key = rope(key, rotation)
    entries = torch.cat((latent[0], key[0, :, 0]), -1)
    cache.view(-1, cache.shape[-1])[step.device.cache_slots] = to_cache(entries, cache)
    return q


def head_sizes(expansion: Matrix, q: Tensor, key: Tensor) -> tuple[int, int]:
    """How many of each head's rows in `expansion` make its plain key, and then its value."""
    plain = q.shape[3] - key.shape[3]
    return plain, expansion.shape[0] // q.shape[2] - plain


def split_expansion(expansion: Tensor, heads: int, plain: int) -> tuple[Tensor, Tensor]:
    """Views of each head's rows: [heads, plain, rank] for keys, [heads, value, rank] for values."""
    by_head = expansion.view(heads, -1, expansion.shape[1])
    return by_head[:, :plain], by_head[:, plain:]
