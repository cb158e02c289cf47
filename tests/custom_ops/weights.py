"""Weights in each internal format, with every part varied."""

import torch

from autodeploy.checkpoint.quantization.rounded import rounded
from autodeploy.checkpoint.recipes import Stored
from autodeploy.formats import FP8, MXFP4, NVFP4, Format

FORMATS = {
    "fp8": FP8._replace(fp8_inputs=False),
    "block_fp8": Format("fp8", 128),
    "nvfp4": NVFP4,
    "mxfp4": MXFP4,
    "int4": Format("int4", 32),
    "int4_by_row": Format("int4"),
}


def quantized(weight, format):
    """Rows and groups of `weight` are rescaled first, so that their scales differ."""
    *rows, width = weight.shape
    by_group = torch.rand(*rows, width // 16, device=weight.device).repeat_interleave(16, -1)
    weight = (weight * (0.3 + by_group) * (0.5 + by_group[..., :1])).to(weight.dtype)
    recipe = rounded(Stored("w", tuple(weight.shape), weight.dtype), FORMATS.get(format, format))
    parts = recipe.quantized.map(lambda part: part.materialize({"w": weight}, weight.device))
    if parts.zeros is not None:
        parts.zeros.random_(5, 12)
    if parts.row_scales is not None:
        parts.row_scales.mul_(0.5 + torch.rand_like(parts.row_scales))
    return parts
