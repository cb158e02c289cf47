"""Experts for a few tokens: two GEMVs that read only the chosen experts."""

import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.epilogue import epilogue_arguments, expert_epilogue
from autodeploy.custom_ops.kernels.gemv import gemv_tile, row_products
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import blocks
from autodeploy.custom_ops.kernels.norm import norm_arguments
from autodeploy.custom_ops.kernels.products import load_vector_strip, times_vector
from autodeploy.custom_ops.kernels.strips import kernel_weights
from autodeploy.custom_ops.moe import Experts
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.formats import bits_per_weight


@kernel()
def expert_up_kernel(
    x, ids, shares, weights, bias, hidden, x_stride,
    norm_weight, EPS: tl.constexpr, OFFSET: tl.constexpr,
    TOP_K: tl.constexpr, N: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program gives a few hidden values of one (token, expert) pair, times its router weight."""
    rows, pair = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1)
    wait_for_previous(PDL)
    release_next(PDL)  # after the wait, so that the next kernel may read `ids` before its own
    expert, share = tl.load(ids + pair).to(tl.int64), tl.load(shares + pair)
    y, up, _ = row_products(
        x + pair // TOP_K * x_stride, None, None, None, norm_weight,
        weights, expert * ((2 if GATED else 1) * N), rows, N, EPS, OFFSET, GATED, BLOCK_K, False,
    )  # fmt: skip
    y = expert_epilogue(y, up, bias, expert, rows, N, ACTIVATION, GATED, LIMIT, ALPHA)
    tl.store(hidden + pair * N + rows, y * share, rows < N)


@kernel()
def expert_down_kernel(
    hidden, ids, shares, weights, bias, residual, out, TOP_K: tl.constexpr, N: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A token's experts, side by side, are one matrix of TOP_K * K columns."""
    K: tl.constexpr = weights.K
    EXACT: tl.constexpr = hidden.dtype.element_ty == tl.float32
    rows, token = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1)
    y = tl.zeros([BLOCK_N], tl.float32)
    release_next(PDL)
    at, firsts = rows[:, None], ()
    for slot in tl.static_range(TOP_K):
        firsts += (tl.load(ids + token * TOP_K + slot).to(tl.int32) * N,)  # type: ignore[assignment]
    for start in tl.static_range(0, TOP_K * K, BLOCK_K):
        strip, columns = load_vector_strip(weights, at, at < N, start, firsts, BLOCK_K)
        if start == 0:
            wait_for_previous(PDL)
            if residual is not None:
                y += tl.load(residual + token * N + rows, rows < N).to(tl.float32)
        values = tl.load(hidden + token * (TOP_K * K) + columns, columns < TOP_K * K, other=0.0)
        y += times_vector(strip, values.to(tl.float32), weights.FORMAT, EXACT)
    if bias is not None:
        for slot in tl.static_range(TOP_K):
            biases = tl.load(bias + firsts[slot] + rows, rows < N)
            y += tl.load(shares + token * TOP_K + slot) * biases.to(tl.float32)
    tl.store(out + token * N + rows, y, rows < N)


def expert_gemvs(
    x: Tensor,
    experts: Experts,
    ids: Tensor,
    weights: Tensor,
    norm: Norm | None,
    residual: Tensor | None,
    pdl: bool,
) -> Tensor:
    (tokens, top_k), (_, size, width) = ids.shape, experts.down.shape
    hidden, out = x.new_empty(tokens, top_k * width), x.new_empty(x.shape)
    up, down = kernel_weights(experts.up), kernel_weights(experts.down)
    tile = gemv_tile(size, experts.gated, bits_per_weight(experts.up))
    expert_up_kernel[(blocks(width, tile.rows), tokens * top_k)](
        x, ids, weights, up, experts.up_bias, hidden, x.stride(0), *norm_arguments(norm),
        top_k, width, tile.rows, tile.columns, *epilogue_arguments(experts),
        num_warps=tile.warps, **chained(pdl),
    )  # fmt: skip
    tile = gemv_tile(top_k * width, False, bits_per_weight(experts.down))
    expert_down_kernel[(blocks(size, tile.rows), tokens)](
        hidden, ids, weights, down, experts.down_bias, residual, out,
        top_k, size, tile.rows, tile.columns, num_warps=tile.warps, **chained(pdl),
    )  # fmt: skip
    return out
