"""Causal attention over one whole sequence: the form that export produces."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops.registry import custom_op


class AttentionOptions(NamedTuple):
    scale: float
    window: int | None = None  # a token sees this many tokens, itself included
    chunk: int | None = None  # a token sees only its own chunk of this many positions
    softcap: float | None = None
    slopes: tuple[float, ...] | None = None  # ALiBi: what each head loses per token of distance

    def first_visible[Positions: (Tensor, np.ndarray)](self, positions: Positions) -> Positions:
        """The earliest position that a token at each of `positions` attends to."""
        if self.window is not None:
            return (positions - (self.window - 1)).clip(0)
        return positions * 0 if self.chunk is None else positions - positions % self.chunk

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """The mask [..., Q, K] for query positions [..., Q] and key positions [..., K]."""
        queries, keys = queries[..., None], keys[..., None, :]
        return (keys <= queries) & (keys >= self.first_visible(queries))


@custom_op(fake=lambda args: args["q"].new_empty((*args["q"].shape[:-1], args["v"].shape[-1])))
def attention(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, sinks: Tensor | None = None
) -> Tensor:
    """Attend within one sequence. Tensors are [1, tokens, heads, head_dim].

    `q` may be shorter than `k` and `v`, and then holds the sequence's last tokens. `sinks` holds
    one extra logit for each query head, which takes probability and contributes no value.
    """
    positions = torch.arange(k.shape[1], device=q.device)
    mask = options.visible(positions[k.shape[1] - q.shape[1] :], positions)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return masked_attention(q, k, v, mask, options, sinks).transpose(1, 2)


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: AttentionOptions, sinks: Tensor | None
) -> Tensor:
    """Attention in float32 for tensors [batch, heads, tokens, head_dim] and a boolean mask."""
    group = q.shape[1] // k.shape[1]
    k, v = (x.float().repeat_interleave(group, 1) for x in (k, v))
    scores = q.float() @ k.mT * options.scale
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    if options.slopes is not None:  # a query's own key is the last that it sees
        distances = mask.sum(-1, keepdim=True) - mask.cumsum(-1)
        scores = scores - scores.new_tensor(options.slopes)[:, None, None] * distances
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.float()[:, None, None].expand(*q.shape[:-1], 1)), -1)
    return (scores.softmax(-1)[..., : k.shape[2]] @ v).to(q.dtype)
