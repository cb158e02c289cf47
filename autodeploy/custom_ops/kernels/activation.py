"""Activations: as a device function for epilogues, and as a kernel of their own."""

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import as_rows, blocks

BLOCK = 1024


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(ACTIVATION is None, "unknown activation")
    return x


@kernel()
def activation_kernel(
    gate, up, out, gate_stride, up_stride,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row_blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // row_blocks).to(tl.int64)
    columns = tl.program_id(0) % row_blocks * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    release_next(PDL)
    wait_for_previous(PDL)
    y = activate(tl.load(gate + row * gate_stride + columns, mask).to(tl.float32), ACTIVATION)
    if up is not None:
        y *= tl.load(up + row * up_stride + columns, mask).to(tl.float32)
    tl.store(out + row * WIDTH + columns, y, mask)


def gated_activation(gate: Tensor, up: Tensor | None, activation: str, pdl: bool = False) -> Tensor:
    """As the op, except that without `up` it applies the plain activation."""
    out = gate.new_empty(gate.shape)
    gate, up = as_rows(gate), None if up is None else as_rows(up)
    rows, width = gate.shape
    activation_kernel[(rows * blocks(width, BLOCK),)](
        gate, up, out, gate.stride(0), 0 if up is None else up.stride(0),
        width, activation, BLOCK, **chained(pdl),
    )  # fmt: skip
    return out
