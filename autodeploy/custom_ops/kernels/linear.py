"""`linear` by token count: a fused GEMV, a skinny GEMM, or cuBLAS between two small kernels."""

import torch
from torch import Tensor

from autodeploy.custom_ops.kernels.activation import gated_activation
from autodeploy.custom_ops.kernels.gemv import gemv
from autodeploy.custom_ops.kernels.layout import as_rows
from autodeploy.custom_ops.kernels.norm import prologue
from autodeploy.custom_ops.kernels.skinny_gemm import SKINNY_TOKENS, skinny_gemm
from autodeploy.custom_ops.rms_norm import Norm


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
    n, tokens = len(weight) // (2 if gated else 1), x.numel() // x.shape[-1]
    shape = (*x.shape[:-1], n)
    residual = None if residual is None else residual.contiguous()
    total = None

    if tokens == 1:
        if addend is not None:
            addend, total = addend.contiguous(), x.new_empty(x.shape)
        out = gemv(
            x, weight, x.new_empty(shape), bias, addend, total, norm, activation, residual, pdl
        )
        return out if total is None else (out, total)

    x, total = prologue(x, addend, norm, pdl)
    x = as_rows(x)
    if tokens <= SKINNY_TOKENS and x.dtype != torch.float32:
        out = skinny_gemm(x, weight, x.new_empty(shape), bias, activation, residual, pdl)
    elif residual is not None and bias is None and activation is None:
        out = torch.addmm(residual.view(-1, n), x, weight.T).view(shape)
    else:
        out = torch.nn.functional.linear(x, weight, bias)
        if activation is not None:
            out = gated_activation(out[:, :n], out[:, n:] if gated else None, activation, pdl)
        out = out.view(shape) if residual is None else out.view(shape).add_(residual)
    return out if total is None else (out, total)
