"""Rotary position embedding."""

from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.registry import Operand, custom_op, triton_implementation


class Rotation(NamedTuple):
    """Each token's rotation. Only the first `rotary` values of a head turn."""

    cos: Operand  # [1, tokens, rotary]
    sin: Operand
    interleaved: bool  # pairs are (2i, 2i + 1) rather than (i, i + rotary / 2)


@custom_op(
    triton_implementation("kernels.rope"), fake=lambda args: args["x"].new_empty(args["x"].shape)
)
def rope(x: Tensor, rotation: Rotation) -> Tensor:
    """Rotate `x`, of shape [1, tokens, heads, head_dim]."""
    rotary = rotation.cos.shape[-1]
    turning = x[..., :rotary].float()
    if rotation.interleaved:
        partners = torch.stack((-turning[..., 1::2], turning[..., ::2]), -1).flatten(-2)
    else:
        partners = torch.cat((-turning[..., rotary // 2 :], turning[..., : rotary // 2]), -1)
    turned = (turning * rotation.cos[:, :, None] + partners * rotation.sin[:, :, None]).to(x.dtype)
    return turned if rotary == x.shape[-1] else torch.cat((turned, x[..., rotary:]), -1)
