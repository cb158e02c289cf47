"""Draw one token from each row of logits, without a host sync."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops.registry import custom_op, triton_implementation


class Draw(NamedTuple):
    """How each row is sampled."""

    filters: Tensor  # float32 [rows, 4]: temperature (0 is greedy), top_k (0 for all), top_p, min_p
    seeds: Tensor  # [rows]


@custom_op(triton_implementation("kernels.sampling"), fake=lambda args: None)
def pick_tokens(logits: Tensor, draw: Draw | None, out: Tensor) -> None:
    """Fill `out` [rows, 2] with each row's token, and 1 if the row's best logit was finite.

    The largest of `logit + temperature * Gumbel noise` is a draw from the softmax. A draw depends
    on its own row and seed alone, but an implementation may use any generator and method.
    """
    if draw is not None:
        logits = logits.to(torch.float32, copy=True)
        for row, filters, seed in zip(logits, *(field.tolist() for field in draw), strict=True):
            if temperature := filters[0]:
                row.masked_fill_(row < smallest_kept(row, *filters), -torch.inf)
                noise = np.random.default_rng(seed).gumbel(size=len(row))
                row += temperature * torch.from_numpy(noise).to(row)
    best, tokens = logits.max(-1)
    out[:, 0], out[:, 1] = tokens, best.isfinite()


def smallest_kept(
    row: Tensor, temperature: float, top_k: float, top_p: float, min_p: float
) -> Tensor:
    """Top-p applies to what top-k leaves, after temperature. Tokens that tie at a cut are kept."""
    if not top_k and top_p == 1 and not min_p:
        return row.min()
    ordered = torch.from_numpy(np.sort(row.cpu().numpy())).flip(0)  # far faster than torch's sort
    in_top_k = ordered >= ordered[int(top_k) - 1]
    weights = torch.exp((ordered - ordered[0]) / max(temperature, 1e-30))
    masses = (weights * in_top_k).cumsum(0)
    nucleus = (masses - weights < top_p * masses[-1]) | (top_p == 1)
    kept = in_top_k & nucleus & (weights >= min_p)
    return ordered.masked_fill(~kept, torch.inf).min().minimum(ordered[0])
