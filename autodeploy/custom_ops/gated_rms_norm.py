"""The gated RMSNorm that follows a recurrence."""

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.registry import custom_op, triton_implementation
from autodeploy.custom_ops.rms_norm import Norm, rms_norm


@custom_op(
    triton_implementation("kernels.gated_norm"),
    fake=lambda args: args["x"].new_empty(args["x"].shape, dtype=args["norm"].dtype),
)
def gated_rms_norm(
    x: Tensor, gate: Tensor, norm: Norm, group: int, sigmoid: bool, gate_first: bool
) -> Tensor:
    """Normalise each `group` columns of `x`, and multiply by `silu(gate)` before or after.

    `sigmoid` takes SiLU's place. The weight has a value for each column, or for one group's.
    """
    gate = (torch.sigmoid if sigmoid else F.silu)(gate.float()).unflatten(-1, (-1, group))
    groups = x.unflatten(-1, (-1, group))
    weight = None if norm.weight is None else norm.weight.view(-1, group)
    exact = norm._replace(weight=weight, dtype=torch.float32)
    y = rms_norm(groups * gate, exact) if gate_first else rms_norm(groups, exact) * gate
    return y.flatten(-2).to(norm.dtype)
