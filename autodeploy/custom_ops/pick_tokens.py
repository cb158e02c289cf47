"""Draw one token from each row of logits, without a host sync."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops.registry import custom_op, triton_implementation


class Draw(NamedTuple):
    """How each row is sampled. Every field is [rows]."""

    temperatures: Tensor  # 0 picks the largest logit
    floors: Tensor | None  # smaller logits are never picked
    seeds: Tensor


@custom_op(triton_implementation("kernels.sampling"), fake=lambda args: None)
def pick_tokens(logits: Tensor, draw: Draw | None, out: Tensor) -> None:
    """Fill `out` [rows, 2] with each row's token, and 1 if the row's best logit was finite.

    The largest of `logit + temperature * Gumbel noise` is a draw from the softmax. The noise
    depends on the row's seed alone, but an implementation may use any generator.
    """
    if draw is not None:
        logits = logits.to(torch.float32, copy=True)
        if draw.floors is not None:
            logits.masked_fill_(logits < draw.floors[:, None], -torch.inf)
        for row in draw.temperatures.nonzero()[:, 0].tolist():
            noise = np.random.default_rng(int(draw.seeds[row])).gumbel(size=logits.shape[1])
            logits[row] += draw.temperatures[row] * torch.from_numpy(noise).to(logits)
    best, tokens = logits.max(-1)
    out[:, 0], out[:, 1] = tokens, best.isfinite()
