"""The checkpoints that `make_checkpoints.py` wrote, and transformers on their weights."""

import shutil
from pathlib import Path

import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.masking_utils import eager_mask

from autodeploy.checkpoint.binding import stored_recipes
from autodeploy.checkpoint.source import open_checkpoint
from autodeploy.config import Config, Layers
from autodeploy.custom_ops import AttentionOptions
from autodeploy.custom_ops.attention import masked_attention
from autodeploy.formats import Quantized
from autodeploy.graph.nodes import op_name

CHECKPOINTS = Path(__file__).with_name("checkpoints")
NAMES = sorted(folder.name for folder in CHECKPOINTS.iterdir())
PROBE = [(7 * position * position + position) % 29 + 3 for position in range(24)]


def copy_of(name, tmp_path):
    return Path(shutil.copytree(CHECKPOINTS / name, tmp_path / name))


@torch.no_grad()
def dequantized_model(folder):
    """transformers' model in float32, holding what our readers say that the folder stands for."""
    checkpoint = open_checkpoint(folder, Layers().validate(Config))
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(checkpoint.config, dtype=torch.float32, **plain)
    tensors = checkpoint.open_tensors()
    recipes, _ = stored_recipes(model, checkpoint, tensors)
    for name, weight in model.state_dict().items():
        recipes[name].fill(weight, tensors)
    return model.eval().requires_grad_(False)


def with_fp8_cache(model, scales):
    """Make `model` round its keys and values as a cache with each layer's pair of `scales` does."""

    def attention(module, q, k, v, mask, scaling, **others):
        k, v = (
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype) * scale
            for x, scale in zip((k, v), scales[module.layer_idx], strict=True)
        )
        out = masked_attention(q, k, v, mask == 0, AttentionOptions(scaling), None)
        return out.transpose(1, 2), None

    AttentionInterface.register(name := f"fp8_cache_{id(model)}", attention)
    AttentionMaskInterface.register(name, eager_mask)
    model.config._attn_implementation = name
    return model


def formats(llm):
    """The format of each weight that the graph's ops take, in order. None if it is plain."""
    found = []
    for node in llm.graph.graph.nodes:
        place = {"linear": 1, "paged_mla_attention": 3, "lookup": 0}.get(op_name(node))
        found += node.args[1][:2] if op_name(node) == "moe" else []
        found += [] if place is None else [node.args[place]]
    return [weight.format.name if isinstance(weight, Quantized) else None for weight in found]
