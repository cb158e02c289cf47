"""A mixture of experts, with its router, norm and residual as optional parts."""

from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.expert_linear import grouped_by_expert
from autodeploy.custom_ops.linear import ONEDNN_SUPPORT, epilogue, prologue
from autodeploy.custom_ops.registry import (
    Arguments,
    Implementation,
    Operand,
    Scratch,
    custom_op,
    triton_implementation,
)
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.custom_ops.routing import Router, route
from autodeploy.custom_ops.weights import Multiply, kernel_objection, multiply


class Experts(NamedTuple):
    up: Operand  # [experts, width, hidden]; if gated, the gate's rows and then up's
    down: Operand  # [experts, hidden, width]
    up_bias: Operand | None
    down_bias: Operand | None
    activation: str  # a key of ACTIVATIONS
    gated: bool
    # With a limit, the activation is gate * sigmoid(alpha * gate) * (up + 1) on clamped inputs.
    limit: float | None = None
    alpha: float = 1.0
    first: int | None = None  # if other ranks hold other experts, the number of this one's first


def own_choices(ids: Tensor, weights: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Choices in this rank's numbers. Another rank's expert becomes the first, with no weight."""
    if experts.first is None:
        return ids, weights
    ids = ids - experts.first
    own = (ids >= 0) & (ids < experts.up.shape[0])
    return ids * own, weights * own


def choices_per_token(args: Arguments) -> int:
    router = args["router"]
    return args["ids"].shape[-1] if router is None else router.top_k + router.shared


def _fake(args: Arguments) -> Tensor | tuple[Tensor, Tensor]:
    y = args["x"].new_empty(args["x"].shape)
    return y if args["addend"] is None else (y, y)


def _scratch(args: Arguments) -> Scratch:
    _, hidden, width = args["experts"].down.shape
    return Scratch(choices_per_token(args) * (hidden + width) * args["x"].dtype.itemsize)


def _check_triton(args: Arguments) -> str | None:
    return kernel_objection(args["experts"].up) or kernel_objection(args["experts"].down)


@custom_op(
    triton_implementation("kernels.moe", _check_triton),
    Implementation("onednn", f"{__package__}.onednn", ONEDNN_SUPPORT),
    fake=_fake,
    syncs=True,
    scratch=_scratch,
)
def moe(
    x: Tensor,
    experts: Experts,
    ids: Tensor | None = None,
    weights: Tensor | None = None,
    router: Router | None = None,
    addend: Tensor | None = None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The weighted sum of each token's experts on `norm(x + addend)`, plus `residual`.

    The choice is either given, as `ids` and `weights` [tokens, top_k], or made by `router`.
    With `addend`, the sum is returned as a second result, as by `linear`.
    """
    return mix(multiply, x, experts, ids, weights, router, addend, norm, residual)


def mix(
    multiply: Multiply,
    x: Tensor,
    experts: Experts,
    ids: Tensor | None,
    weights: Tensor | None,
    router: Router | None,
    addend: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
) -> Tensor | tuple[Tensor, Tensor]:
    normed, total = prologue(x, addend, norm)
    rows = normed.flatten(0, -2)
    if router is not None:
        ids, weights = route(rows, router)
    assert ids is not None and weights is not None
    ids, weights = own_choices(ids, weights, experts)
    product = grouped_by_expert(ids, multiply)
    hidden = product(rows, experts.up, experts.up_bias)
    if experts.limit is None:
        hidden = epilogue(hidden, experts.activation, experts.gated, None)
    else:
        gate, up = hidden.clamp(max=experts.limit).chunk(2, -1)
        hidden = gate * torch.sigmoid(experts.alpha * gate) * (up.clamp(min=-experts.limit) + 1)
    outputs = product(hidden, experts.down, experts.down_bias)
    y = (outputs.unflatten(0, ids.shape) * weights[..., None]).sum(1).to(x.dtype).view(x.shape)
    y = y if residual is None else y + residual
    return y if addend is None else (y, total)
