"""A residual add and the RMSNorm that follows it."""

import torch
from torch import Tensor

from autodeploy.custom_ops.registry import Arguments, custom_op, triton_implementation
from autodeploy.custom_ops.rms_norm import Norm, rms_norm


def _fake(args: Arguments) -> tuple[Tensor, Tensor]:
    x = args["x"]
    total_dtype = torch.promote_types(x.dtype, args["addend"].dtype)
    return x.new_empty(x.shape, dtype=args["norm"].dtype), x.new_empty(x.shape, dtype=total_dtype)


@custom_op(triton_implementation("kernels.norm"), fake=_fake)
def add_rms_norm(
    x: Tensor, addend: Tensor, norm: Norm, cast: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Return the normalised sum and the sum. The norm sees the sum as `cast`, if given."""
    total = x + addend
    return rms_norm(total.to(cast or total.dtype), norm), total
