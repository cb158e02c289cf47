"""RMSNorm over the last dimension."""

from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.registry import Operand, custom_op, triton_implementation


class Norm(NamedTuple):
    """One RMSNorm, as an argument of `rms_norm` and of the ops that it folds into."""

    weight: Operand | None
    eps: float
    offset: float  # 1.0 for models that scale by `1 + weight`
    rounding: torch.dtype  # of the normalised value before scaling; kernels may keep float32
    dtype: torch.dtype  # of the result


@custom_op(
    triton_implementation("kernels.norm"),
    fake=lambda args: args["x"].new_empty(args["x"].shape, dtype=args["norm"].dtype),
)
def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    x = x.float()
    x = (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + norm.eps)).to(norm.rounding)
    if norm.weight is not None:
        x = x * (norm.weight.float() + norm.offset if norm.offset else norm.weight)
    return x.to(norm.dtype)
