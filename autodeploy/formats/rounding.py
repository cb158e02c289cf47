"""Quantizing a matrix by rounding to the nearest, with scales from its largest magnitudes.

Each function gives one part of a `Quantized`, for a weight [..., N, K].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.formats.codes import E4M3_MAX, FP4_MAX, join_nibbles, pack_words, to_e4m3
from autodeploy.formats.quantized import Format, Quantized

INT4_ZERO = 8
ROUNDED_AT_ONCE = 1 << 24
TINY = 1e-30  # a scale for weights that are all zero

# Halfway between FP4's magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
FP4_BORDERS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def row_scales(weight: Tensor, format: Format) -> Tensor:
    """FP8 has one for each row. NVFP4 has one for each matrix, repeated."""
    largest = _largest(weight)
    if format.name == "fp8":
        return largest / E4M3_MAX
    return largest.amax(-1, keepdim=True).expand_as(largest) / (FP4_MAX * E4M3_MAX)


def scales(weight: Tensor, format: Format) -> Tensor:
    return _scales_for(_largest_in_groups(weight, format), format)


def _scales_for(largest: Tensor, format: Format) -> Tensor:
    if format.name == "nvfp4":
        relative = largest / (FP4_MAX * row_scales(largest, format)[..., None])
        return to_e4m3(relative.clamp(min=2**-9)).view(torch.uint8)
    if format.name == "mxfp4":
        return (torch.log2(largest / FP4_MAX).ceil() + 127).to(torch.uint8)
    return largest / E4M3_MAX if format.name == "fp8" else (largest / 7).clamp(min=2**-24).half()


def codes(weight: Tensor, format: Format) -> Tensor:
    largest = _largest_in_groups(weight, format)
    by_group = None if format.group is None else _scales_for(largest, format)
    by_row = row_scales(largest, format) if has_row_scales(format) else None
    steps = Quantized(format, weight.dtype, None, by_group, None, by_row).factors().flatten(0, -2)
    rows, width = weight.flatten(0, -2), weight.shape[-1]
    size, pieces = max(1, ROUNDED_AT_ONCE // width), []
    for piece, step in zip(rows.split(size), steps.split(size), strict=True):
        step = step.repeat_interleave(format.group, 1)[:, :width] if format.group else step
        pieces.append(_round(piece / step, format))
    return torch.cat(pieces).unflatten(0, weight.shape[:-1])


def has_row_scales(format: Format) -> bool:
    return format.group is None or format.name == "nvfp4"


def _round(x: Tensor, format: Format) -> Tensor:
    if format.name == "fp8":
        return to_e4m3(x).view(torch.uint8)
    if format.name == "int4":
        nibbles = (x.round() + INT4_ZERO).clamp(0, 15).to(torch.uint8)
    else:
        nibbles, magnitudes = (x < 0).to(torch.uint8) << 3, x.abs()
        for code, border in enumerate(FP4_BORDERS):  # a tie goes to the even code
            nibbles += magnitudes >= border if code % 2 else magnitudes > border
    return pack_words(join_nibbles(nibbles), fp4=format.name != "int4")


def _largest_in_groups(weight: Tensor, format: Format) -> Tensor:
    """All that scales depend on: [..., N, groups]."""
    group = format.group or weight.shape[-1]
    missing = -weight.shape[-1] % group
    padded = F.pad(weight, (0, missing)) if missing else weight
    return _largest(padded.unflatten(-1, (-1, group)))


def _largest(x: Tensor) -> Tensor:
    lowest, highest = x.aminmax(dim=-1)
    return torch.maximum(-lowest, highest).float().clamp(min=TINY)
