"""Readers for FP8, NVFP4 and MXFP4."""

import math

import torch
from torch import Tensor

from autodeploy.checkpoint.quantization.layer import FLOATS, Layer
from autodeploy.checkpoint.quantization.scheme import Declared
from autodeploy.checkpoint.recipes import Computed, Recipe
from autodeploy.formats import MXFP4, NVFP4, Format, Quantized
from autodeploy.formats.codes import E4M3, pack_words

BYTES = (torch.uint8,)


def read_fp8(layer: Layer, declared: Declared | None, block_rows: int) -> Quantized:
    """One scale for the matrix, for each row, or for each block. All are multipliers."""
    codes = layer.take("weight", (E4M3,), (None, None))
    suffix = "weight_scale" if layer.find("weight_scale_inv") is None else "weight_scale_inv"
    stored = layer.take(suffix, (*FLOATS, torch.float8_e8m0fnu))
    rows, width = codes.shape
    grid = stored.shape[::2] if len(stored.shape) == 4 else (*stored.shape, 1, 1)[:2]
    is_fp8 = declared is not None and declared.format.name == "fp8"
    format = declared.format if declared and is_fp8 else Format("fp8")
    height = {1: rows, rows: 1}.get(grid[0], block_rows)
    group = None if grid[1] == 1 else format.group or block_rows
    wanted = -(-rows // height), -(-width // (group or width))
    if grid != wanted or math.prod(grid) != math.prod(stored.shape):
        raise layer.misshapen(suffix, f"a weight of {[rows, width]} needs {list(wanted)}")
    shape = (rows,) if group is None else (rows, grid[1])
    factors = Computed.of(_repeat_rows, shape, torch.float32, stored, arguments=(height, shape))
    scales, row_scales = (None, factors) if group is None else (factors, None)
    format = format._replace(group=group)
    return Quantized(format, torch.float32, _as_bytes(codes), scales, None, row_scales)


def read_fp4(layer: Layer, suffix: str) -> Quantized:
    """ModelOpt's `weight` or compressed-tensors' `weight_packed`, which differ in one scale."""
    codes = layer.take(suffix, BYTES, (None, None))
    rows, width = codes.shape[0], 2 * codes.shape[1]
    powers_of_two = layer.take("weight_scale", (E4M3, torch.uint8)).dtype == torch.uint8
    format = MXFP4 if powers_of_two else NVFP4
    assert format.group is not None
    if width % format.group:
        raise layer.misshapen(suffix, f"{format} holds rows in whole groups of {format.group}")
    scales = _as_bytes(layer.take("weight_scale", (E4M3, *BYTES), (rows, width // format.group)))
    row_scales = None
    if format is NVFP4:
        inverted = suffix == "weight_packed"
        scale = layer.take_scalar("weight_global_scale" if inverted else "weight_scale_2")
        scale = (
            Computed.of(torch.reciprocal, scale.shape, scale.dtype, scale) if inverted else scale
        )
        row_scales = Computed.of(
            _repeat_rows, (rows,), scale.dtype, scale, arguments=(rows, (rows,))
        )
    words = Computed.of(
        pack_words, (rows, width // 8), torch.int32, codes, arguments=(True,), axes=(0, 1)
    )
    return Quantized(format, torch.float32, words, scales, None, row_scales)


def read_mxfp4_experts(layer: Layer) -> Quantized:
    """`_blocks` [experts, outputs, inputs / 32, 16] and `_scales`."""
    blocks = layer.take("blocks", BYTES, (None, None, None, 16))
    scales = layer.take("scales", BYTES, blocks.shape[:3])
    shape = (*blocks.shape[:2], 4 * blocks.shape[2])
    words = Computed.of(_pack_blocks, shape, torch.int32, blocks, axes=(0, 1, 2))
    return Quantized(MXFP4, torch.float32, words, scales)


def _as_bytes(stored: Recipe) -> Recipe:
    return Computed.of(_bytes, stored.shape, torch.uint8, stored, axes=(0, 1))


def _bytes(x: Tensor) -> Tensor:
    return x.view(torch.uint8)


def _repeat_rows(scales: Tensor, height: int, shape: tuple[int, ...]) -> Tensor:
    return scales.float().reshape(-1, *shape[1:]).repeat_interleave(height, 0)[: shape[0]]


def _pack_blocks(blocks: Tensor) -> Tensor:
    return pack_words(blocks.flatten(2), fp4=True)
