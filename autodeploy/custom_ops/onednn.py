"""`linear` on a CPU through oneDNN, which multiplies few rows several times faster than BLAS."""

import torch
from torch import Tensor

from autodeploy.custom_ops.linear import epilogue, prologue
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
) -> Tensor | tuple[Tensor, Tensor]:
    normed, total = prologue(x, addend, norm)
    product = torch.ops.mkldnn._linear_pointwise.default(normed, weight, bias, "none", [], "")
    y = epilogue(product, activation, gated, residual)
    return y if addend is None else (y, total)
