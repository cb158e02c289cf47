"""A mixture of experts, with its router, norm and residual as optional parts."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.expert_linear import Multiply, grouped_by_expert
from autodeploy.custom_ops.linear import ONEDNN_SUPPORT, epilogue
from autodeploy.custom_ops.registry import (
    Arguments,
    Implementation,
    custom_op,
    triton_implementation,
)
from autodeploy.custom_ops.rms_norm import Norm, rms_norm
from autodeploy.custom_ops.routing import Router, route


class Experts(NamedTuple):
    up: Tensor  # [experts, width, hidden]; if gated, the gate's rows and then up's
    down: Tensor  # [experts, hidden, width]
    up_bias: Tensor | None
    down_bias: Tensor | None
    activation: str  # a key of ACTIVATIONS
    gated: bool
    # With a limit, the activation is gate * sigmoid(alpha * gate) * (up + 1) on clamped inputs.
    limit: float | None = None
    alpha: float = 1.0


def choices_per_token(args: Arguments) -> int:
    router = args["router"]
    return args["ids"].shape[-1] if router is None else router.top_k + router.shared


def _scratch(args: Arguments) -> int:
    _, hidden, width = args["experts"].down.shape
    return choices_per_token(args) * (hidden + width) * args["x"].dtype.itemsize


@custom_op(
    triton_implementation("kernels.moe"),
    Implementation("onednn", f"{__package__}.onednn", ONEDNN_SUPPORT),
    fake=lambda args: args["x"].new_empty(args["x"].shape),
    syncs=True,
    scratch=_scratch,
)
def moe(
    x: Tensor,
    experts: Experts,
    ids: Tensor | None = None,
    weights: Tensor | None = None,
    router: Router | None = None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """The weighted sum of each token's experts on `norm(x)`, plus `residual`.

    The choice is either given, as `ids` and `weights` [tokens, top_k], or made by `router`.
    """
    return mix(F.linear, x, experts, ids, weights, router, norm, residual)


def mix(
    multiply: Multiply,
    x: Tensor,
    experts: Experts,
    ids: Tensor | None,
    weights: Tensor | None,
    router: Router | None,
    norm: Norm | None,
    residual: Tensor | None,
) -> Tensor:
    rows = (x if norm is None else rms_norm(x, norm)).flatten(0, -2)
    if router is not None:
        ids, weights = route(rows, router)
    assert ids is not None and weights is not None
    hidden = grouped_by_expert(rows, ids, experts.up, experts.up_bias, multiply)
    if experts.limit is None:
        hidden = epilogue(hidden, experts.activation, experts.gated, None)
    else:
        gate, up = hidden.clamp(max=experts.limit).chunk(2, -1)
        hidden = gate * torch.sigmoid(experts.alpha * gate) * (up.clamp(min=-experts.limit) + 1)
    outputs = grouped_by_expert(hidden, ids, experts.down, experts.down_bias, multiply)
    y = (outputs.unflatten(0, ids.shape) * weights[..., None]).sum(1).to(x.dtype).view(x.shape)
    return y if residual is None else y + residual
