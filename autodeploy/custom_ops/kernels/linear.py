"""`linear` by token count: a fused GEMV, our own GEMM, or cuBLAS between small kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.kernels.activation import gated_activation
from autodeploy.custom_ops.kernels.gemm import gemm
from autodeploy.custom_ops.kernels.gemm_tiles import SKINNY_TOKENS, prefers_gemm
from autodeploy.custom_ops.kernels.gemv import gemv
from autodeploy.custom_ops.kernels.layout import as_rows
from autodeploy.custom_ops.kernels.narrow import to_fp8, to_shuffled
from autodeploy.custom_ops.kernels.norm import prologue
from autodeploy.custom_ops.kernels.products import fp8_weight
from autodeploy.custom_ops.kernels.rows import dense
from autodeploy.custom_ops.kernels.scaled_mm import cublas_takes, scaled_mm
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.formats import Matrix, Quantized, bits_per_weight


def linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    norm: Norm | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    pdl: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    residual, total = None if residual is None else residual.contiguous(), None
    if isinstance(weight, Quantized) and weight.order is not None:
        (x, total), addend, norm = prologue(x, addend, norm, pdl), None, None
        x = x.index_select(-1, weight.order)
    product = gemv if x.numel() == x.shape[-1] else _for_tokens
    out, summed = product(x, weight, bias, addend, norm, activation, gated, residual, pdl)
    total = total if summed is None else summed
    return out if total is None else (out, total)


def _for_tokens(
    x: Tensor, weight: Matrix, bias: Tensor | None, addend: Tensor | None, norm: Norm | None,
    activation: str | None, gated: bool, residual: Tensor | None, pdl: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    n, tokens = weight.shape[0] // (2 if gated else 1), x.numel() // x.shape[-1]
    ours = prefers_gemm(tokens, weight) and x.dtype != torch.float32
    fp8 = fp8_weight(weight) if tokens > SKINNY_TOKENS else None
    in_cublas = fp8 and cublas_takes(x, fp8) and not (ours and fp8.format.group)
    if fp8 and (ours or in_cublas):
        rows, scales, total = to_fp8(x, addend, norm, fp8.format.group, pdl)
    elif ours and isinstance(weight, Quantized) and bits_per_weight(weight) == 4:
        dtype = torch.float16 if weight.format.name == "nvfp4" else x.dtype
        rows, scales, total = to_shuffled(x, addend, norm, dtype, pdl)
    else:
        normed, total = prologue(x, addend, norm, pdl)
        rows, scales = as_rows(normed), None

    if fp8 and in_cublas:
        assert scales is not None
        out = _finish(scaled_mm(rows, scales, fp8, bias), n, activation, residual, pdl)
    elif ours:
        out = gemm(rows, scales, weight, x.new_empty(tokens, n), bias, activation, residual, pdl)
    elif residual is not None and bias is None and activation is None:
        out = torch.addmm(residual.view(-1, n), rows, dense(weight, pdl).T)
    else:
        out = _finish(F.linear(rows, dense(weight, pdl), bias), n, activation, residual, pdl)
    return out.view(*x.shape[:-1], n), total


def _finish(
    y: Tensor, n: int, activation: str | None, residual: Tensor | None, pdl: bool
) -> Tensor:
    if activation is not None:
        y = gated_activation(y[:, :n], y[:, n:] if n < y.shape[1] else None, activation, pdl)
    return y if residual is None else y.add_(residual.view(-1, n))
