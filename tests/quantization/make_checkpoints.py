"""Write the tiny checkpoints in `checkpoints/`, each with its producer's own library.

Each also gets `logits.npy`: what transformers gives for PROBE in float32, on the weights that the
producer's library dequantizes. `modelopt-fp8` and `modelopt-nvfp4` came from ModelOpt's exporter
as they are, and get only that. The tests need none of these libraries:

    pip install nvidia-modelopt==0.49.0 compressed-tensors==0.21.0
    pip install --no-deps autoawq==0.2.9 auto-gptq==0.7.1
    python -m tests.quantization.make_checkpoints [NAME...]
"""

import copy
import importlib.util
import json
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from tests.models import tiny_model
from tests.quantization.fixtures import CHECKPOINTS, PROBE

SIZES = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}
EXPERTS = {**SIZES, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
MODELS = {
    "dense": ("llama", SIZES),
    "wide": ("llama", SIZES | {"intermediate_size": 256, "head_dim": 64, "num_attention_heads": 2}),
    "ragged": ("qwen2", SIZES | {"intermediate_size": 160, "layer_types": ["full_attention"]}),
    "moe": ("qwen3_moe", EXPERTS | {"num_experts": 4}),
    "mla": (
        "deepseek_v3",
        EXPERTS
        | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},
    ),
    "gpt_oss": (
        "gpt_oss",
        EXPERTS | {"num_local_experts": 4, "layer_types": ["sliding_attention"]},
    ),
}
PROJECTION = re.compile(r"(.*_proj\w*)\.weight")


def build(kind):
    model_type, sizes = MODELS[kind]
    model = tiny_model(model_type, **sizes)
    model.config.architectures = [type(model).__name__]
    for name, weight in model.named_parameters():  # so that no two layers share a scale
        weight.mul_(0.5 + torch.rand(())) if "proj" in name else None
    return model.bfloat16()


def rewrite(folder, kind, quantize, config):
    """`quantize(weight)` gives the tensors that replace a layer's, and what they stand for."""
    build(kind).save_pretrained(folder)
    stored, plain = {}, load_file(folder / "model.safetensors")
    for key, weight in dict(plain).items():
        if (layer := PROJECTION.fullmatch(key)) and (result := quantize(weight.float())):
            stored |= {f"{layer[1]}.{suffix}": part for suffix, part in result[0].items()}
            plain[key] = result[1]
        else:
            stored[key] = weight
    save(folder, stored, config)
    return plain


def save(folder, tensors, quantization_config):
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantization_config
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def as_layer(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    layer.weight.copy_(weight)
    return layer


def modelopt(folder, kind, recipe, mlp_recipe=None):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.nn import TensorQuantizer

    model, config = build(kind), copy.deepcopy(getattr(mtq, recipe))
    for entry in getattr(mtq, mlp_recipe)["quant_cfg"] if mlp_recipe else ():
        if entry.get("cfg"):
            config["quant_cfg"].append(entry | {"quantizer_name": f"*mlp{entry['quantizer_name']}"})
    with mock.patch.object(TensorQuantizer, "_fake_quantize", lambda self, x: x):  # it needs a GPU
        mtq.quantize(model, config, lambda m: m(torch.tensor([PROBE])))
        export_hf_checkpoint(model, export_dir=folder)
    return modelopt_weights(folder)


def modelopt_weights(folder):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    stored = load_file(folder / "model.safetensors")
    plain = {key: tensor for key, tensor in stored.items() if "_scale" not in key}
    for key, codes in plain.items():
        scale = stored.get(f"{key}_scale")
        if codes.dtype == torch.uint8:
            shape = torch.Size((len(codes), 2 * codes.shape[1]))
            plain[key] = NVFP4QTensor(shape, torch.float32, codes).dequantize(
                scale=scale, double_scale=stored[f"{key}_scale_2"], block_sizes={-1: 16}
            )
        elif scale is not None:
            blocks = {"block_sizes": {-1: 128, -2: 128}} if scale.ndim == 4 else {}
            scale = scale[:, 0, :, 0] if blocks else scale.reshape(-1, 1)
            plain[key] = FP8QTensor(codes.shape, torch.float32, codes).dequantize(
                scale=scale, **blocks
            )
    return plain


def compressed_tensors(folder, kind, preset, **changes):
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor

    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    compressors = []

    def quantize(weight):
        model = nn.Sequential(layer := as_layer(weight))
        ct.apply_quantization_config(model, copy.deepcopy(config))
        rows, columns = arguments.block_structure or (
            len(weight) if arguments.strategy == "tensor" else 1,
            arguments.group_size or weight.shape[1],
        )
        pool = partial(nn.functional.max_pool2d, kernel_size=(rows, columns), ceil_mode=True)
        low, high = -pool(-weight[None])[0], pool(weight[None])[0]
        if (overall := getattr(layer, "weight_global_scale", None)) is not None:
            overall.copy_(ct.utils.generate_gparam(low.min(), high.max()))
        scale, zero = ct.utils.calculate_qparams(low, high, arguments, overall)
        for name, parameter in layer.named_parameters():
            filling = {"weight_scale": scale, "weight_zero_point": zero}.get(name)
            if filling is not None or name.startswith("input"):
                parameter.data = (
                    torch.ones(1) if filling is None else filling.reshape(parameter.shape)
                ).to(parameter.dtype)
        exact = ct.fake_quantize(
            weight, layer.weight_scale, layer.weight_zero_point, arguments, global_scale=overall
        )
        compressors.append(ModelCompressor.from_pretrained_model(model))
        compressors[-1].compress_model(model)
        return layer.state_dict(), exact

    plain = rewrite(folder, kind, quantize, None)
    compressors[0].quantization_config.ignore = ["lm_head", "re:.*mlp.gate$"]
    compressors[0].update_config(folder)
    return plain


def block_fp8(folder, kind, block, scale_fmt):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)

    def quantize(weight):
        parts = Fp8Quantize(quantizer).convert({".weight": weight})
        if len(parts) == 1:  # the block does not divide it
            return None
        exact = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
        return {key[1:]: part for key, part in parts.items()}, exact

    return rewrite(folder, kind, quantize, config.to_dict())


def mxfp4(folder, kind):
    """transformers' quantizer needs a GPU, so the codes are random. Its decoder runs anywhere."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    build(kind).save_pretrained(folder)
    plain = load_file(folder / "model.safetensors")
    stored = {key: tensor for key, tensor in plain.items() if not key.endswith("_proj")}
    for key in plain.keys() - stored.keys():
        experts, inputs, outputs = plain[key].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        plain[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    save(folder, stored, {"quant_method": "mxfp4", "modules_to_not_convert": kept})
    return plain


def import_alone(package, module):
    """One module of a package whose `__init__` needs an older transformers."""
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(f"{package}.{module}")


def grid(weight, group):
    """Scales and zero points [N, groups] that keep every code within 0 to 15."""
    low, high = weight.unflatten(1, (-1, group)).aminmax(dim=2)
    scales = ((high - low) / 13).half().float()
    return scales, (-low / scales).round() + 1


def awq(folder, kind):
    gemm = import_alone("awq", "modules.linear.gemm")

    def quantize(weight):
        scales, zeros = (part.T.contiguous() for part in grid(weight, 32))
        layer = gemm.WQLinear_GEMM.from_linear(as_layer(weight), 4, 32, False, scales, zeros)
        exact = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32)
        return layer.state_dict(), exact.T

    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
    return rewrite(folder, kind, quantize, config | {"version": "gemm"})


def gptq(folder, kind, desc_act):
    packer = import_alone("auto_gptq", "nn_modules.qlinear.qlinear_cuda")

    def quantize(weight):
        rows, width = weight.shape
        shuffled = torch.randperm(width, generator=torch.Generator().manual_seed(width))
        order = shuffled if desc_act else torch.arange(width)
        layer = packer.QuantLinear(4, 32, width, rows, bias=True)  # a bias of zeros, as it saves
        layer.pack(as_layer(weight), *grid(weight[:, order], 32), order.argsort().int() // 32)
        return layer.state_dict() | {"scales": layer.scales.half()}, layer(torch.eye(width)).T

    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
    return rewrite(folder, kind, quantize, config | {"desc_act": desc_act})


MAKERS = {
    "modelopt-fp8": (modelopt_weights,),
    "modelopt-nvfp4": (modelopt_weights,),
    "modelopt-fp8-moe": (modelopt, "moe", "FP8_DEFAULT_CFG"),
    "modelopt-nvfp4-moe": (modelopt, "moe", "NVFP4_DEFAULT_CFG"),
    "modelopt-fp8-rows": (modelopt, "dense", "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-fp8-blocks": (modelopt, "wide", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt-mixed": (modelopt, "dense", "FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG"),
    "ct-nvfp4": (compressed_tensors, "dense", "NVFP4"),
    "ct-nvfp4-mla": (compressed_tensors, "mla", "NVFP4A16"),
    "ct-fp8": (compressed_tensors, "dense", "FP8"),
    "ct-fp8-rows-moe": (compressed_tensors, "moe", "FP8_DYNAMIC"),
    "ct-fp8-blocks": (compressed_tensors, "ragged", "FP8_BLOCK"),
    "ct-mxfp4": (compressed_tensors, "dense", "MXFP4A16"),
    "ct-w4a16": (partial(compressed_tensors, group_size=64), "dense", "W4A16"),
    "ct-w4a16-asymmetric-moe": (partial(compressed_tensors, group_size=32), "moe", "W4A16_ASYM"),
    "block-fp8": (block_fp8, "wide", (128, 128), "ue8m0"),
    "block-fp8-mla": (block_fp8, "mla", (8, 16), "float"),
    "mxfp4-moe": (mxfp4, "gpt_oss"),
    "awq": (awq, "dense"),
    "awq-moe": (awq, "moe"),
    "gptq-reordered": (gptq, "dense", True),
    "gptq-moe": (gptq, "moe", False),
}


@torch.no_grad()
def make(name):
    torch.manual_seed(0)
    (maker, *arguments), folder = MAKERS[name], CHECKPOINTS / name
    weights = maker(folder, *arguments)
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    with tempfile.TemporaryDirectory() as plain:
        config.save_pretrained(plain)
        tensors = {key: weight.float().contiguous() for key, weight in weights.items()}
        save_file(tensors, Path(plain, "model.safetensors"))
        model = AutoModelForCausalLM.from_pretrained(
            plain, dtype=torch.float32, attn_implementation="eager"
        )
        np.save(folder / "logits.npy", model(torch.tensor([PROBE])).logits[0].numpy())


if __name__ == "__main__":
    for name in sys.argv[1:] or MAKERS:
        make(name)
