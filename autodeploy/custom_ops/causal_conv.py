"""A causal, depthwise convolution along the tokens."""

import torch
from torch import Tensor

from autodeploy.custom_ops.linear import epilogue
from autodeploy.custom_ops.registry import Arguments, custom_op, triton_implementation
from autodeploy.custom_ops.step import StateSite, Step, carried


def conv_state(args: Arguments) -> StateSite:
    """A request's latest inputs, oldest first."""
    channels, width = args["weight"].shape
    return StateSite(((width - 1) * args["dilation"], channels), args["x"].dtype)


def _check_triton(args: Arguments) -> str | None:
    history = conv_state(args).shape[0]
    return f"it looks back up to 32 tokens, not {history}" if history > 32 else None


@custom_op(
    triton_implementation("kernels.causal_conv", _check_triton),
    fake=lambda args: args["x"].new_empty(args["x"].shape),
    syncs=True,
)
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    dilation: int,
    state: Tensor | None = None,
    step: Step | None = None,
) -> Tensor:
    """Convolve `x` [1, tokens, channels] with `weight` [channels, width], oldest tap first.

    With `state` and `step`, each sequence continues from its slot. Without, `x` is one sequence.
    """
    out = torch.zeros_like(x[0])
    site = conv_state({"x": x, "weight": weight, "dilation": dilation})
    for tokens, past in carried(site, x, state, step):
        inputs = torch.cat((past, x[0, tokens]))
        windows = inputs.unfold(0, len(past) + 1, 1)[..., ::dilation]
        y = (windows.float() * weight).sum(-1)
        out[tokens] = epilogue(y if bias is None else y + bias, activation, False, None)
        past.copy_(inputs[len(inputs) - len(past) :])
    return out[None]
