"""Readers for INT4: compressed-tensors' W4A16, AWQ and GPTQ."""

import torch
from torch import Tensor

from autodeploy.checkpoint.quantization.layer import FLOATS, Layer
from autodeploy.checkpoint.quantization.scheme import Declared
from autodeploy.checkpoint.recipes import Computed, Constant, Filled, Recipe, Transposed
from autodeploy.errors import CheckpointError
from autodeploy.formats import Format, Quantized
from autodeploy.formats.codes import join_nibbles, pack_words, split_nibbles
from autodeploy.formats.rounding import INT4_ZERO

WORDS = (torch.int32,)
INTEGERS = (torch.int32, torch.int64)
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word holds each of its eight columns


def read_w4a16(layer: Layer, declared: Declared | None) -> Quantized:
    """Words [N, K / 8], and zero points packed along N if the weights are asymmetric."""
    words = layer.take("weight_packed", WORDS, (None, None))
    rows, width = words.shape[0], 8 * words.shape[1]
    if (shape := layer.read("weight_shape", INTEGERS, (2,)).tolist()) != [rows, width]:
        raise layer.misshapen("weight_packed", f"eight 4-bit codes a word do not make {shape}")
    scales = layer.take("weight_scale", FLOATS, (rows, None))
    groups = scales.shape[1]
    zeros: Recipe = Filled(scales.name, scales.shape, torch.uint8, INT4_ZERO)
    if layer.find("weight_zero_point") is not None or (declared and declared.asymmetric):
        stored = Transposed.of(layer.take("weight_zero_point", WORDS, (-(-rows // 8), groups)))
        zeros = Computed.of(_zeros, scales.shape, torch.uint8, stored, arguments=(rows, "plain"))
    group = _group_size(layer, "weight_scale", declared, width, groups)
    return _int4(layer, "weight_g_idx", declared, group, words, scales, zeros)


def read_awq(layer: Layer, declared: Declared | None) -> Quantized:
    """Words [K, N / 8], whose nibbles are shuffled."""
    stored = layer.take("qweight", WORDS, (None, None))
    rows, width = 8 * stored.shape[1], stored.shape[0]
    if width % 8:
        raise layer.misshapen("qweight", "INT4 holds rows in whole words of 8 columns")
    words = Computed.of(_awq_words, (rows, width // 8), torch.int32, stored, axes=(1, 0))
    return _with_transposed_scales(layer, declared, words, "awq")


def read_gptq(layer: Layer, declared: Declared | None, zero_points: str) -> Quantized:
    """Words [K / 8, N]."""
    words = Transposed.of(layer.take("qweight", WORDS, (None, None)))
    return _with_transposed_scales(layer, declared, words, zero_points)


def _with_transposed_scales(
    layer: Layer, declared: Declared | None, words: Recipe, zero_points: str
) -> Quantized:
    rows, width = words.shape[0], 8 * words.shape[1]
    scales = Transposed.of(layer.take("scales", FLOATS, (None, rows)))
    groups = scales.shape[1]
    stored = layer.take("qzeros", WORDS, (groups, -(-rows // 8)))
    zeros = Computed.of(_zeros, scales.shape, torch.uint8, stored, arguments=(rows, zero_points))
    group = _group_size(layer, "scales", declared, width, groups)
    return _int4(layer, "g_idx", declared, group, words, scales, zeros)


def _group_size(
    layer: Layer, suffix: str, declared: Declared | None, width: int, groups: int
) -> int:
    if groups == 1:
        return width
    if declared and (size := declared.format.group) and -(-width // size) == groups:
        return size
    if not groups or width % groups:
        raise layer.misshapen(suffix, f"that many groups do not divide {width} columns")
    return width // groups


def _int4(
    layer: Layer, index_suffix: str, declared: Declared | None, group: int,
    words: Recipe, scales: Recipe, zeros: Recipe,
) -> Quantized:  # fmt: skip
    """`words` hold their columns in order. An index of each column's group may reorder them."""
    width, order = 8 * words.shape[1], None
    reordered = declared is not None and declared.reordered and group < width
    if reordered or layer.find(index_suffix) is not None:
        index = layer.read(index_suffix, INTEGERS, (width,))
        groups, columns = index.sort(stable=True)
        if not torch.equal(groups.long(), torch.arange(width) // group):
            raise CheckpointError(f"{layer.name(index_suffix)} does not make groups of {group}")
        if reordered or not torch.equal(index, groups):  # one name, so that equal orders are equal
            order = Constant.of("column_order", columns.int())
    sources = [words, order] if order else [words]  # reordered columns are never sliced
    codes = Computed.of(_repack, words.shape, torch.int32, *sources, axes=(0, 1))
    return Quantized(Format("int4", group), torch.float32, codes, scales, zeros, None, order)


def _repack(words: Tensor, order: Tensor | None = None) -> Tensor:
    pairs = words.view(torch.uint8)
    return pack_words(
        pairs if order is None else join_nibbles(split_nibbles(pairs)[:, order]), False
    )


def _unshuffled(words: Tensor) -> Tensor:
    return split_nibbles(words).unflatten(1, (-1, 8))[..., AWQ_NIBBLES].flatten(1)


def _awq_words(stored: Tensor) -> Tensor:
    return join_nibbles(_unshuffled(stored).T).contiguous().view(torch.int32)


def _zeros(words: Tensor, rows: int, layout: str) -> Tensor:
    """Zero points [N, groups] from words [groups, N / 8]."""
    words = words + 0x11111111 if layout == "word" else words
    nibbles = _unshuffled(words) if layout == "awq" else split_nibbles(words)
    return ((nibbles + 1) % 16 if layout == "nibble" else nibbles).T[:rows]
