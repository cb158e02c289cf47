"""Giving each layer to the reader that its stored tensors call for."""

import logging

import torch

from autodeploy.checkpoint.quantization.floats import read_fp4, read_fp8, read_mxfp4_experts
from autodeploy.checkpoint.quantization.integers import read_awq, read_gptq, read_w4a16
from autodeploy.checkpoint.quantization.layer import Layer
from autodeploy.checkpoint.quantization.scheme import Scheme
from autodeploy.checkpoint.recipes import Dequantized, Recipe, Stored, Tensors, Transposed
from autodeploy.errors import CheckpointError
from autodeploy.formats import Quantized
from autodeploy.formats.codes import E4M3

logger = logging.getLogger("autodeploy")

# Inputs stay in 16 bits, or get a scale for each token, so calibrated ones are never needed.
INPUT_SCALES = ("input_scale", "input_global_scale", "activation_scale")


def read_tensors(tensors: Tensors, scheme: Scheme) -> dict[str, Recipe]:
    """A recipe for each tensor of the checkpoint, by the name that it would have unquantized.

    Whatever no reader takes is left as it is stored, for binding to place or to refuse.
    """
    recipes: dict[str, Recipe] = {
        key: Stored(key, tuple(tensor.shape), tensor.dtype) for key, tensor in tensors.items()
    }
    quantized, listed = {}, []
    for key, tensor in tensors.items():
        module, _, suffix = key.rpartition(".")
        layer = Layer(key, f"{module}.", tensors, recipes)
        if suffix.endswith("_blocks") and tensor.dtype == torch.uint8:
            name = key.removesuffix("_blocks")
            parts = read_mxfp4_experts(Layer(key, f"{name}_", tensors, recipes))
            quantized[name] = Transposed.of(Dequantized.of(name, parts))
        elif found := _read_layer(layer, suffix, tensor.dtype, module, scheme):
            layer.discard(*INPUT_SCALES)
            quantized[f"{module}.weight"] = Dequantized.of(f"{module}.weight", found)
            listed += [key] if module in scheme.ignored else []
    if both := quantized.keys() & recipes.keys():
        raise CheckpointError(f"the checkpoint has {min(both)} both quantized and not")
    if listed:
        others = f" and {len(listed) - 1} more" if listed[1:] else ""
        logger.info("read as quantized, though the config excludes it: %s%s", listed[0], others)
    return recipes | quantized


def _read_layer(
    layer: Layer, suffix: str, dtype: torch.dtype, module: str, scheme: Scheme
) -> Quantized | None:
    if suffix == "weight" and dtype == E4M3:
        return read_fp8(layer, scheme.declared(module), scheme.block_rows)
    if suffix in ("weight", "weight_packed") and dtype == torch.uint8:
        return read_fp4(layer, suffix)
    if suffix == "weight_packed":
        return read_w4a16(layer, scheme.declared(module))
    if suffix != "qweight":
        return None
    if scheme.method == "awq":
        return read_awq(layer, scheme.declared(module))
    if scheme.method == "gptq":
        return read_gptq(layer, scheme.declared(module), scheme.zero_points)
    raise CheckpointError(f"{layer.key} is packed, but config.json declares neither AWQ nor GPTQ")
