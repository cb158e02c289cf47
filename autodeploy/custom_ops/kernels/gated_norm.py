"""`gated_rms_norm`."""

import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import as_rows, blocks, power_of_two
from autodeploy.custom_ops.kernels.norm import inverse_rms, load_scale, norm_arguments
from autodeploy.custom_ops.rms_norm import Norm


@kernel()
def gated_norm_kernel(
    x, gate, out, x_stride, gate_stride, weight, EPS: tl.constexpr, OFFSET: tl.constexpr,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, WEIGHTS: tl.constexpr,
    SIGMOID: tl.constexpr, GATE_FIRST: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr, BLOCK_GROUP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    within = tl.arange(0, BLOCK_GROUP)[None, :]
    columns = groups * GROUP + within
    mask = (columns < WIDTH) & (within < GROUP)
    release_next(PDL)
    scale = load_scale(weight, columns % WEIGHTS, mask, OFFSET)
    wait_for_previous(PDL)
    values = tl.load(x + row * x_stride + columns, mask, other=0.0).to(tl.float32)
    logits = tl.load(gate + row * gate_stride + columns, mask, other=0.0).to(tl.float32)
    factors = tl.sigmoid(logits)
    if not SIGMOID:
        factors *= logits
    if GATE_FIRST:
        values *= factors
    else:
        scale *= factors
    values *= inverse_rms(tl.sum(values * values, 1), GROUP, EPS)[:, None]
    tl.store(out + row * WIDTH + columns, values * scale, mask)


def gated_rms_norm(
    x: Tensor, gate: Tensor, norm: Norm, group: int, sigmoid: bool, gate_first: bool,
    pdl: bool = False,
) -> Tensor:  # fmt: skip
    out = x.new_empty(x.shape, dtype=norm.dtype)
    x, gate = as_rows(x), as_rows(gate)
    rows, width = x.shape
    block = power_of_two(group)
    groups = max(1, 1024 // block)
    gated_norm_kernel[(rows, blocks(width // group, groups))](
        x, gate, out, x.stride(0), gate.stride(0), *norm_arguments(norm),
        width, group, group if norm.weight is None else norm.weight.numel(),
        sigmoid, gate_first, groups, block, num_warps=min(16, max(4, block // 512)), **chained(pdl),
    )  # fmt: skip
    return out
