"""`moe` by token count. Nothing here waits for the host, so all of it runs in CUDA graphs."""

import torch
from torch import Tensor

from autodeploy.custom_ops.kernels.expert_gemm import expert_gemms
from autodeploy.custom_ops.kernels.expert_gemv import expert_gemvs
from autodeploy.custom_ops.kernels.gemv import gemv
from autodeploy.custom_ops.kernels.layout import as_rows
from autodeploy.custom_ops.kernels.norm import rms_norm
from autodeploy.custom_ops.kernels.routing import choose_experts
from autodeploy.custom_ops.moe import Experts
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.custom_ops.routing import Router


def moe(
    x: Tensor,
    experts: Experts,
    ids: Tensor | None = None,
    weights: Tensor | None = None,
    router: Router | None = None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    pdl: bool = False,
) -> Tensor:
    rows = as_rows(x)
    residual = None if residual is None else residual.contiguous()
    if norm is not None and len(rows) > 1:
        rows, norm = rms_norm(rows, norm, pdl), None
    if router is not None:
        ids, weights = choose_experts(
            _logits(rows, router.weight, norm, pdl), router, router.bias, pdl
        )
    assert ids is not None and weights is not None
    ids, weights = ids.contiguous(), weights.contiguous()
    if len(rows) == 1 or prefers_gemvs(ids.numel(), len(experts.up)):
        return expert_gemvs(rows, experts, ids, weights, norm, residual, pdl).view(x.shape)
    return expert_gemms(rows, experts, ids, weights, residual, pdl).view(x.shape)


def prefers_gemvs(pairs: int, experts: int) -> bool:
    """GEMVs read an expert once for each of its tokens, which is fine while few share one."""
    return 4 * pairs <= experts


def _logits(rows: Tensor, weight: Tensor, norm: Norm | None, pdl: bool) -> Tensor:
    """In float32, since rounding them would flip choices."""
    if len(rows) == 1:
        out = rows.new_empty((1, len(weight)), dtype=torch.float32)
        return gemv(rows, weight, out, norm=norm, pdl=pdl)
    if rows.is_cuda and rows.dtype == weight.dtype != torch.float32:
        return torch.mm(rows, weight.T, out_dtype=torch.float32)
    return rows.float() @ weight.float().T
