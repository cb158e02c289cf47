"""`linear` by token count: a fused GEMV, a skinny GEMM, or cuBLAS between two small kernels."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.activation import activate, gated_activation
from autodeploy.custom_ops.kernels.chain import chained, prefetch, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.layout import as_rows, blocks, power_of_two
from autodeploy.custom_ops.kernels.norm import add_rms_norm, inverse_rms, load_scale, rms_norm
from autodeploy.custom_ops.rms_norm import Norm

SKINNY_TOKENS = 64


@triton.jit
def load_weights(weight, rows, columns, N: tl.constexpr, K: tl.constexpr):
    """A tile of an [N, K] weight. Each is read once, so it should not displace anything in L2."""
    pointers = weight + rows[:, None].to(tl.int64) * K + columns[None, :]
    mask = (rows[:, None] < N) & (columns[None, :] < K)
    return tl.load(pointers, mask, other=0.0, eviction_policy="evict_first")


@triton.jit
def epilogue(y, up, bias, rows, N: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr):
    if bias is not None:
        y += tl.load(bias + rows, rows < N).to(tl.float32)
        if GATED:
            up += tl.load(bias + N + rows, rows < N).to(tl.float32)
    y = activate(y, ACTIVATION)
    if GATED:
        y *= up
    return y


@triton.jit
def gemv_kernel(
    x, addend, total, norm_weight, weight, up_weight, bias, residual, out,
    N: tl.constexpr, K: tl.constexpr, EPS: tl.constexpr, OFFSET: tl.constexpr,
    ACTIVATION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One token. A program holds a few weight rows in registers and recomputes the norm."""
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    y = tl.zeros([BLOCK_N], tl.float32)
    up = tl.zeros([BLOCK_N], tl.float32)
    squares = 0.0
    release_next(PDL)
    for start in tl.static_range(0, K, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        mask = columns < K
        tile = load_weights(weight, rows, columns, N, K)
        if up_weight is not None:
            up_tile = load_weights(up_weight, rows, columns, N, K)
        scale = load_scale(norm_weight, columns, mask, OFFSET)
        if start == 0:
            wait_for_previous(PDL)
            if residual is not None:
                carried = tl.load(residual + rows, rows < N)
        values = tl.load(x + columns, mask, other=0.0).to(tl.float32)
        if addend is not None:
            values += tl.load(addend + columns, mask, other=0.0).to(tl.float32)
            tl.store(total + columns, values, mask & (tl.program_id(0) == 0))
        if EPS is not None:
            squares += tl.sum(values * values)
            values *= scale
        y += tl.sum(tile.to(tl.float32) * values[None, :], 1)
        if up_weight is not None:
            up += tl.sum(up_tile.to(tl.float32) * values[None, :], 1)
    if EPS is not None:  # the norm's factor is one number, so it can follow the product
        y *= inverse_rms(squares, K, EPS)
        up *= inverse_rms(squares, K, EPS)
    y = epilogue(y, up, bias, rows, N, ACTIVATION, up_weight is not None)
    if residual is not None:
        y += carried.to(tl.float32)
    tl.store(out + rows, y, rows < N)


@triton.jit(do_not_specialize=["token_count"])
def skinny_kernel(
    x, weight, up_weight, bias, residual, out, token_count, x_stride,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PREFETCH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A few tokens. The weight is the left operand, since tensor cores want that side tall."""
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    tokens = tl.arange(0, BLOCK_M)[None, :]
    y = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    up = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    release_next(PDL)
    if PDL and PREFETCH:  # a pipelined loop loads nothing before the wait
        lines = tl.minimum(tl.arange(0, PREFETCH // 64) * 64, K - 1)
        offsets = tl.minimum(rows, N - 1)[:, None].to(tl.int64) * K + lines[None, :]
        prefetch(weight + offsets)
        if up_weight is not None:
            prefetch(up_weight + offsets)
    wait_for_previous(PDL)
    for start in range(0, K, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        mask = (tokens < token_count) & (columns[:, None] < K)
        values = tl.load(x + tokens * x_stride + columns[:, None], mask, other=0.0)
        y = tl.dot(load_weights(weight, rows, columns, N, K), values, y)
        if up_weight is not None:
            up = tl.dot(load_weights(up_weight, rows, columns, N, K), values, up)
    y = epilogue(y, up, bias, rows[:, None], N, ACTIVATION, up_weight is not None)
    mask = (tokens < token_count) & (rows[:, None] < N)
    if residual is not None:
        y += tl.load(residual + tokens * N + rows[:, None], mask).to(tl.float32)
    tl.store(out + tokens * N + rows[:, None], y, mask)


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 1
    prefetch: int = 0


def gemv_tile(n: int, k: int, gated: bool) -> Tile:
    columns = min(power_of_two(k), 16384)
    rows = max(1, 8192 // (columns * (2 if gated else 1)))
    return Tile(rows, columns, max(4, columns // 2048))


def skinny_tile(tokens: int, n: int, k: int, gated: bool) -> Tile:
    rows = 64 if n >= 8192 else 32 if n >= 4096 else 16
    return Tile(rows, 128, 4, 3 if gated else 4, 512)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    norm: Norm | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    pdl: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    k = x.shape[-1]
    n, tokens = weight.shape[0] // (2 if gated else 1), x.numel() // k
    shape = (*x.shape[:-1], n)
    up_weight = weight[n:] if gated else None
    residual = None if residual is None else residual.contiguous()
    total = None

    if tokens == 1:
        out, tile = x.new_empty(shape), gemv_tile(n, k, gated)
        if addend is not None:
            addend, total = addend.contiguous(), x.new_empty(x.shape)
        norm_weight, eps, offset = (None, None, 0.0) if norm is None else norm[:3]
        gemv_kernel[(blocks(n, tile.rows),)](
            x.contiguous(), addend, total, norm_weight, weight, up_weight, bias, residual, out,
            n, k, eps, offset, activation, tile.rows, tile.columns,
            num_warps=tile.warps, **chained(pdl),
        )  # fmt: skip
        return out if total is None else (out, total)

    if norm is not None and addend is not None:
        x, total = add_rms_norm(x, addend, norm, pdl=pdl)
    elif norm is not None:
        x = rms_norm(x, norm, pdl)
    x = as_rows(x)
    if tokens <= SKINNY_TOKENS and x.dtype != torch.float32:
        out, tile = x.new_empty(shape), skinny_tile(tokens, n, k, gated)
        skinny_kernel[(blocks(n, tile.rows),)](
            x, weight, up_weight, bias, residual, out, tokens, x.stride(0),
            n, k, activation, max(16, power_of_two(tokens)), tile.rows, tile.columns, tile.prefetch,
            num_warps=tile.warps, num_stages=tile.stages, **chained(pdl),
        )  # fmt: skip
    elif residual is not None and bias is None and activation is None:
        out = torch.addmm(residual.view(-1, n), x, weight.T).view(shape)
    else:
        out = torch.nn.functional.linear(x, weight, bias)
        if activation is not None:
            out = gated_activation(out[:, :n], out[:, n:] if gated else None, activation, pdl)
        out = out.view(shape) if residual is None else out.view(shape).add_(residual)
    return out if total is None else (out, total)
