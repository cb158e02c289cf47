"""Products on a CPU through oneDNN, which multiplies few rows several times faster than BLAS."""

import torch
from torch import Tensor

from autodeploy.custom_ops.linear import epilogue, prologue
from autodeploy.custom_ops.moe import Experts, mix
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.custom_ops.routing import Router
from autodeploy.formats import Matrix


def multiply(x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    norm: Norm | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    normed, total = prologue(x, addend, norm)
    y = epilogue(multiply(normed, weight, bias), activation, gated, residual)
    return y if addend is None else (y, total)


def moe(
    x: Tensor,
    experts: Experts,
    ids: Tensor | None = None,
    weights: Tensor | None = None,
    router: Router | None = None,
    addend: Tensor | None = None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    return mix(multiply, x, experts, ids, weights, router, addend, norm, residual)
