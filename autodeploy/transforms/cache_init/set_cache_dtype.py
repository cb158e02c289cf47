import math

import torch
from torch import Tensor
from torch.fx import Node

from autodeploy.checkpoint.recipes import Computed, Recipe
from autodeploy.custom_ops import paged_attention, paged_mla_attention
from autodeploy.errors import CheckpointError
from autodeploy.formats.codes import E4M3
from autodeploy.graph.nodes import arguments, origin, value
from autodeploy.transforms import Job, Stage, register_pass


@register_pass(Stage.CACHE_INIT, required=True)
def set_cache_dtype(job: Job) -> None:
    """Apply `kv_cache_config.dtype`, and give an FP8 cache the checkpoint's scales.

    paged_attention(q, k, v, cache)  ->  paged_attention(q, k, v, fp8_cache, cache_scales=...)

    MLA's cache takes none: the scales are for keys and values, and it holds normalised latents.
    """
    nodes = [*job.calls_of(paged_attention), *job.calls_of(paged_mla_attention)]
    scheme, scales = job.exported.scheme, job.exported.cache_scales
    if spare := scales.keys() - {origin(node).module for node in nodes}:
        raise CheckpointError(f"the checkpoint's tensor {scales[min(spare)][0].name} has no place")
    name = job.config.kv_cache_config.dtype
    if scheme.cache not in (None, "fp8"):
        if name == "auto":
            raise CheckpointError(
                f"the checkpoint's KV cache is in {scheme.cache}; set kv_cache_config.dtype"
            )
        scales = {}  # they are for that type
    if name == "auto" and not (scales or scheme.cache):
        return
    dtype = E4M3 if name in ("auto", "fp8") else getattr(torch, name)
    for node in nodes:
        module = origin(node).module
        if dtype == E4M3 and module in scales and node.target is paged_attention:
            node.update_kwarg("cache_scales", job.edit.weight(_by_head(node, *scales[module])))
        elif dtype == E4M3 and scales and module not in scales:
            if module not in scheme.ignored:
                raise CheckpointError(f"the checkpoint has no k_scale for {module}, as for others")
            if name == "auto":
                job.decline(node, "the checkpoint excludes this layer from quantization")
                continue
        cache, sites = arguments(node)["cache"], job.module.meta["attention_sites"]
        caches, index = cache.args
        sites[index] = sites[index]._replace(cache_dtype=dtype)
        cache.meta["val"] = value(caches)[index] = value(cache).to(dtype)
        job.report.matches += 1


def _by_head(node: Node, *pair: Recipe) -> Recipe:
    heads = value(arguments(node)["k"]).shape[2]
    for scale in pair:
        if math.prod(scale.shape) not in (1, heads):
            raise CheckpointError(
                f"{scale.name} has shape {list(scale.shape)}, but there are {heads} KV heads"
            )
    return Computed.of(_stack_scales, (2, heads), torch.float32, *pair)


def _stack_scales(keys: Tensor, values: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(keys.float().flatten(), values.float().flatten()))
