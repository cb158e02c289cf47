"""`moe` by token count. Nothing here waits for the host, so all of it runs in CUDA graphs."""

import torch
from torch import Tensor

from autodeploy.custom_ops.kernels.expert_gemm import expert_gemms
from autodeploy.custom_ops.kernels.expert_gemv import expert_gemvs
from autodeploy.custom_ops.kernels.gemm import gemm
from autodeploy.custom_ops.kernels.gemm_tiles import prefers_gemm
from autodeploy.custom_ops.kernels.gemv import gemv
from autodeploy.custom_ops.kernels.layout import as_rows
from autodeploy.custom_ops.kernels.norm import prologue
from autodeploy.custom_ops.kernels.routing import choose_experts
from autodeploy.custom_ops.moe import Experts, own_choices
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.custom_ops.routing import Router


def moe(
    x: Tensor,
    experts: Experts,
    ids: Tensor | None = None,
    weights: Tensor | None = None,
    router: Router | None = None,
    addend: Tensor | None = None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    pdl: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    residual = None if residual is None else residual.contiguous()
    # The router's logits stay in float32, since rounding them would flip choices.
    if router is not None and x.numel() == x.shape[-1]:  # one token: its GEMVs apply the norm
        logits, total = gemv(x, router.weight, None, addend, norm, pdl=pdl, dtype=torch.float32)
        rows = as_rows(x if total is None else total)
    else:
        (rows, total), norm = prologue(x, addend, norm, pdl), None
        rows = as_rows(rows)
        if router is not None:
            logits = _product_in_float32(rows, router.weight, pdl)
    if router is not None:
        ids, weights = choose_experts(logits.flatten(0, -2), router, pdl)
    assert ids is not None and weights is not None
    ids, weights = own_choices(ids.contiguous(), weights.contiguous(), experts)
    if len(rows) == 1 or prefers_gemvs(ids.numel(), experts.up.shape[0]):
        out = expert_gemvs(rows, experts, ids, weights, norm, residual, pdl).view(x.shape)
    else:
        out = expert_gemms(rows, experts, ids, weights, residual, pdl).view(x.shape)
    return out if total is None else (out, total)


def prefers_gemvs(pairs: int, experts: int) -> bool:
    """GEMVs read an expert once for each of its tokens, which is fine while few share one."""
    return 8 * pairs <= experts


def _product_in_float32(rows: Tensor, weight: Tensor, pdl: bool) -> Tensor:
    if rows.dtype == weight.dtype != torch.float32:
        if prefers_gemm(len(rows), weight):
            logits = rows.new_empty((len(rows), len(weight)), dtype=torch.float32)
            return gemm(rows, None, weight, logits, pdl=pdl)
        if rows.is_cuda:
            return torch.mm(rows, weight.T, out_dtype=torch.float32)
    return rows.float() @ weight.float().T
