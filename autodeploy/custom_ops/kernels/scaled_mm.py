"""Products of FP8 inputs and FP8 weights through cuBLAS, which is far faster at them than ours."""

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.language.target_info import current_target

from autodeploy.formats import Quantized
from autodeploy.formats.codes import E4M3


def cublas_takes(x: Tensor, weight: Quantized) -> bool:
    """For a weight that takes FP8 inputs. Only Hopper has scales for each 128 columns."""
    (n, k), group = weight.shape, weight.format.group
    if x.dtype != torch.bfloat16 or n % 16:
        return False
    return not group or (not x.is_cpu and k % group == 0 and current_target().arch == 90)


def scaled_mm(codes: Tensor, scales: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    """`codes` and `scales` are as `to_fp8` gives them."""
    right, tokens = weight.codes.view(E4M3).T, len(codes)
    if weight.scales is None:
        operands = codes.view(E4M3), right, scales, weight.row_scales[None]
        return torch._scaled_mm(*operands, bias, out_dtype=weight.dtype, use_fast_accum=True)
    if tokens % 4:  # each group's scales must be contiguous, and 16-byte aligned
        codes, scales = (F.pad(x, (0, 0, 0, -tokens % 4)) for x in (codes, scales))
    operands = codes.view(E4M3), right, scales.T.contiguous().T, weight.scales.T.contiguous()
    out = torch._scaled_mm(*operands, out_dtype=weight.dtype)[:tokens]
    return out if bias is None else out.add_(bias)
