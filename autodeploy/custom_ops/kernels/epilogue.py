"""What follows a product: bias, activation and gate. Dense and expert kernels share it."""

import triton
import triton.language as tl

from autodeploy.custom_ops.kernels.activation import activate
from autodeploy.custom_ops.moe import Experts


@triton.jit
def epilogue(
    y, up, bias, rows, N: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    LIMIT: tl.constexpr = None, ALPHA: tl.constexpr = 1.0,
):  # fmt: skip
    if bias is not None:
        y += tl.load(bias + rows, rows < N).to(tl.float32)
        if GATED:
            up += tl.load(bias + N + rows, rows < N).to(tl.float32)
    if LIMIT is None:
        y = activate(y, ACTIVATION)
    else:
        y = tl.minimum(y, LIMIT, tl.PropagateNan.ALL)
        y *= tl.sigmoid(ALPHA * y)
        up = tl.clamp(up, -LIMIT, LIMIT) + 1
    if GATED:
        y *= up
    return y


@triton.jit
def expert_epilogue(
    y, up, bias, expert, rows, N: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr,
):  # fmt: skip
    if bias is not None:
        bias += expert * ((2 if GATED else 1) * N)
    return epilogue(y, up, bias, rows, N, ACTIVATION, GATED, LIMIT, ALPHA)


def epilogue_arguments(experts: Experts) -> tuple[object, ...]:
    return experts.activation, experts.gated, experts.limit, experts.alpha
