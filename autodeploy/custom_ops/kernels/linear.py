"""`linear` by token count: a fused GEMV, our own GEMM, or cuBLAS between small kernels."""

import torch
from torch import Tensor

from autodeploy.custom_ops.kernels.activation import gated_activation
from autodeploy.custom_ops.kernels.fp8 import round_inputs
from autodeploy.custom_ops.kernels.gemm import SKINNY_TOKENS, gemm
from autodeploy.custom_ops.kernels.gemv import gemv
from autodeploy.custom_ops.kernels.layout import as_rows
from autodeploy.custom_ops.kernels.norm import prologue
from autodeploy.custom_ops.kernels.products import fp8_weight
from autodeploy.custom_ops.kernels.rows import dense
from autodeploy.custom_ops.kernels.scaled_mm import cublas_takes, scaled_mm
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.formats import Matrix, Quantized

DECODED_TOKENS = 192  # with more, cuBLAS pays even if a quantized weight must be expanded for it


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
    residual = None if residual is None else residual.contiguous()
    one_token, total = x.numel() == x.shape[-1], None
    order = weight.order if isinstance(weight, Quantized) else None
    if not one_token or order is not None:
        (x, total), addend, norm = prologue(x, addend, norm, pdl), None, None
        x = x if order is None else x.index_select(-1, order)
    if one_token:
        out, summed = gemv(x, weight, bias, addend, norm, activation, gated, residual, pdl)
        total = total if summed is None else summed
    else:
        out = _product(as_rows(x), weight, bias, activation, gated, residual, pdl)
        out = out.view(*x.shape[:-1], -1)
    return out if total is None else (out, total)


def _product(
    x: Tensor, weight: Matrix, bias: Tensor | None, activation: str | None, gated: bool,
    residual: Tensor | None, pdl: bool,
) -> Tensor:  # fmt: skip
    n, tokens = weight.shape[0] // (2 if gated else 1), len(x)
    ours = tokens <= (DECODED_TOKENS if isinstance(weight, Quantized) else SKINNY_TOKENS)
    fp8 = fp8_weight(weight) if tokens > SKINNY_TOKENS else None
    if fp8 and cublas_takes(x, fp8) and not (ours and fp8.format.group):
        out = scaled_mm(*round_inputs(x, fp8.format.group, pdl), fp8, bias)
    elif ours and x.dtype != torch.float32:
        rows, scales = round_inputs(x, fp8.format.group, pdl) if fp8 else (x, None)
        return gemm(rows, scales, weight, x.new_empty(tokens, n), bias, activation, residual, pdl)
    elif residual is not None and bias is None and activation is None:
        return torch.addmm(residual.view(-1, n), x, dense(weight, pdl).T)
    else:
        out = torch.nn.functional.linear(x, dense(weight, pdl), bias)
    if activation is not None:
        out = gated_activation(out[:, :n], out[:, n:] if gated else None, activation, pdl)
    return out if residual is None else out.add_(residual.view(-1, n))
