"""The scales of an FP8 KV cache. The cache holds each value divided by its scale."""

import re
from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from autodeploy.checkpoint.recipes import Recipe, Tensors
from autodeploy.errors import CheckpointError

# They belong to an attention module, though some producers store them under a projection.
CACHE_SCALE = re.compile(r"(.*?)(?:\.[qkv]+_proj)??\.(k|v|kv|q|prob)_(?:proj\.output_)?scale")

# By attention module: K's scale and V's, each one number or one for each head.
CacheScales = Mapping[str, tuple[Recipe, Recipe]]


def read_cache_scales(spare: Mapping[str, Recipe], tensors: Tensors) -> CacheScales:
    """`spare` holds the recipes whose names CACHE_SCALE matches."""
    found: dict[str, dict[str, Recipe]] = defaultdict(dict)
    for name, recipe in spare.items():
        module, kind = CACHE_SCALE.fullmatch(name).groups()  # type: ignore[union-attr]
        if kind not in ("q", "prob"):  # queries and probabilities are never rounded to FP8
            _check(recipe.name, tensors[recipe.name])
            found[module] |= dict.fromkeys(kind, recipe)
    for pair in found.values():
        if len(pair) == 1:
            ((kind, recipe),) = pair.items()
            other = "v_scale" if kind == "k" else "k_scale"
            raise CheckpointError(f"the checkpoint has {recipe.name}, but no {other} beside it")
    return {module: (pair["k"], pair["v"]) for module, pair in found.items()}


def _check(name: str, scale: Tensor) -> None:
    if not scale.is_floating_point() or not (scale.float().log().isfinite().all()):
        raise CheckpointError(f"{name} is {scale.flatten().tolist()}, but a scale must be positive")
