"""Which tokens belong to a long request, for RoPE whose frequencies depend on that."""

from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.registry import custom_op
from autodeploy.custom_ops.step import Step


class LongAfter(NamedTuple):
    """When a model's RoPE changes its frequencies: once, or with every token from there on."""

    threshold: int
    dynamic: bool


@custom_op(fake=lambda args: args["positions"].new_empty(args["positions"].shape))
def is_long(positions: Tensor, threshold: int, dynamic: bool, step: Step | None = None) -> Tensor:
    """1 for each token whose sequence has more than `threshold` tokens, in any step; else 0.

    With `dynamic`, by how many tokens it had more when this token joined it. A prompt joins whole.
    """
    if step is None:
        excess = max(0, positions.shape[1] - threshold)
        return torch.full_like(positions, excess if dynamic else min(excess, 1))
    assert step.long is not None
    return step.long[None]
