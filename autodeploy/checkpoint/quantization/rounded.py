"""Recipes that quantize a weight while it loads."""

from collections.abc import Callable

import torch

from autodeploy.checkpoint.recipes import (
    Computed,
    Concatenated,
    Dequantized,
    Filled,
    Recipe,
)
from autodeploy.errors import CheckpointError
from autodeploy.formats import Format, Quantized, rounding


def rounded(weight: Recipe, format: Format) -> Recipe:
    """`weight` [..., N, K] in `format`. Each stored matrix within it gets its own scales."""
    if isinstance(weight, Concatenated) and weight.dim % len(weight.shape) < len(weight.shape) - 1:
        return weight.of(*(rounded(part, format) for part in weight.parts), dim=weight.dim)
    *rows, width = weight.shape
    multiple = {"fp8": 1, "int4": 8}.get(format.name) or format.group
    if multiple and width % multiple:
        raise CheckpointError(
            f"{weight.name} has rows of {width}, but {format} holds multiples of {multiple}; "
            "list it under transforms.quantize_weights.ignore"
        )
    if format.name == "int4" and format.group is None:
        format = format._replace(group=width)

    def part(function: Callable[..., torch.Tensor], dtype: torch.dtype, *columns: int) -> Recipe:
        name = f"{weight.name}_{function.__name__}"
        return Computed(name, (*rows, *columns), dtype, function, (weight,), (format,))

    codes = (torch.uint8, width) if format.name == "fp8" else (torch.int32, width // 8)
    parts = Quantized(format, weight.dtype, part(rounding.codes, *codes))
    if format.group is not None:
        dtype = {"fp8": torch.float32, "int4": torch.float16}.get(format.name, torch.uint8)
        parts = parts._replace(scales=part(rounding.scales, dtype, -(-width // format.group)))
    if format.name == "int4":
        zeros = Filled(weight.name, parts.scales.shape, torch.uint8, rounding.INT4_ZERO)
        parts = parts._replace(zeros=zeros)
    if rounding.has_row_scales(format):
        parts = parts._replace(row_scales=part(rounding.row_scales, torch.float32))
    return Dequantized.of(weight.name, parts)
