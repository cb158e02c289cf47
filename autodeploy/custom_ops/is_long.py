"""Which tokens belong to a long request, for RoPE whose frequencies depend on that."""

import torch
from torch import Tensor

from autodeploy.custom_ops.registry import custom_op
from autodeploy.custom_ops.step import Step


@custom_op(fake=lambda args: args["positions"].new_empty(args["positions"].shape))
def is_long(positions: Tensor, threshold: int, step: Step | None = None) -> Tensor:
    """1 for each token whose sequence has more than `threshold` tokens, in any step; else 0."""
    if step is None:
        return torch.full_like(positions, int(positions.shape[1] > threshold))
    assert step.long is not None
    return step.long[None]
