"""Giving each of a model's tensors a recipe, and checking the checkpoint against the model."""

import math
import re
from contextlib import suppress

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from autodeploy.checkpoint.conversions import converted_recipes
from autodeploy.checkpoint.quantization.cache_scales import (
    CACHE_SCALE,
    CacheScales,
    read_cache_scales,
)
from autodeploy.checkpoint.quantization.layer import FLOATS
from autodeploy.checkpoint.quantization.reading import read_tensors
from autodeploy.checkpoint.recipes import Concatenated, Random, Recipe, Stored, Tensors
from autodeploy.checkpoint.source import Checkpoint
from autodeploy.errors import CheckpointError


def stored_recipes(
    model: PreTrainedModel, checkpoint: Checkpoint, tensors: Tensors
) -> tuple[dict[str, Recipe], CacheScales]:
    """Recipes for the model's state, and for the scales of its KV cache."""
    state, scales = model.state_dict(), {}
    if checkpoint.model is None:
        recipes = converted_recipes(model, state, read_tensors(tensors, checkpoint.scheme))
    else:
        recipes = {
            name: Stored(name, tuple(t.shape), state[name].dtype) for name, t in tensors.items()
        }
    for name in filter(recipes.__contains__, state):
        _check(recipes[name], state[name], tensors)
    for name in sorted(recipes.keys() - state.keys()):
        spare = recipes.pop(name)
        if _is_beside_the_point(model, name, checkpoint.lost_layers) or _is_idle(spare, tensors):
            continue
        if not CACHE_SCALE.fullmatch(name):
            raise CheckpointError(f"the checkpoint's tensor {spare.name} has no place in the model")
        scales[name] = spare

    for copy, original in _ties(model).items():
        if original not in recipes and copy in recipes:
            recipes[original] = recipes[copy]
        # As in transformers, a tie in the config yields to stored tensors that differ.
        if original in recipes and (
            copy not in recipes or _same(recipes[copy], recipes[original], tensors)
        ):
            recipes[copy] = recipes[original]
    # A missing tensor is an error only if the graph turns out to need it.
    return recipes, read_cache_scales(scales, tensors)


def _cast_names(recipe: Recipe) -> list[str]:
    """The stored tensors that `recipe` takes as plain numbers."""
    if isinstance(recipe, Concatenated):
        return [name for part in recipe.parts for name in _cast_names(part)]
    return [recipe.name] if isinstance(recipe, Stored) else []


def _check(recipe: Recipe, wanted: Tensor, tensors: Tensors) -> None:
    for key in _cast_names(recipe):
        if wanted.is_floating_point() and tensors[key].dtype not in FLOATS:
            raise CheckpointError(
                f"{key} is stored as {tensors[key].dtype}, in no format that autodeploy reads"
            )
    if recipe.shape != wanted.shape:
        merged = ", merged with its like," if isinstance(recipe, Concatenated) else ""
        raise CheckpointError(
            f"{recipe.name}{merged} has shape {list(recipe.shape)}, "
            f"but the config needs {list(wanted.shape)}"
        )


def random_recipes(model: PreTrainedModel) -> dict[str, Recipe]:
    """Matrices at standard deviation 0.02, embeddings at 1, norm weights 1, and the rest 0."""
    recipes: dict[str, Recipe] = {}
    for name, wanted in model.state_dict().items():
        owner, _, attribute = name.rpartition(".")
        if isinstance(model.get_submodule(owner), nn.Embedding):
            mean, std = 0.0, 1.0
        elif wanted.ndim > 1 and not attribute.endswith("bias"):
            mean, std = 0.0, 0.02
        else:
            mean, std = float(attribute == "weight"), 0.0
        recipes[name] = Random(name, tuple(wanted.shape), wanted.dtype, mean, std)
    return recipes | {copy: recipes[original] for copy, original in _ties(model).items()}


def _ties(model: PreTrainedModel) -> dict[str, str]:
    return model.get_expanded_tied_weights_keys(all_submodels=True)


def _same(first: Recipe, second: Recipe, tensors: Tensors) -> bool:
    if not isinstance(first, Stored) or not isinstance(second, Stored):
        return False
    a, b = tensors[first.name], tensors[second.name]
    return a.data_ptr() == b.data_ptr() or torch.equal(a, b)


def _is_idle(recipe: Recipe, tensors: Tensors) -> bool:
    """Whether it is a bias or zero point, all zeros, that a quantizer saved for no purpose."""
    module, _, suffix = recipe.name.rpartition(".")
    added_bias = suffix == "bias" and f"{module}.qweight" in tensors
    return (added_bias or suffix.endswith("zero_point")) and not tensors[recipe.name].float().any()


def _is_beside_the_point(model: PreTrainedModel, name: str, allow_extra_layers: bool) -> bool:
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq$"]
    if any(re.search(pattern, name) for pattern in patterns):
        return True
    with suppress(AttributeError):
        return model.get_buffer(name) is not None  # the model computes it
    layer, layers = re.match(r"(.*?)\.(\d+)\.", name), None
    with suppress(AttributeError):
        layers = layer and model.get_submodule(layer[1])
    if layer is None or not isinstance(layers, nn.ModuleList):
        return False
    # Multi-token-prediction layers are stored after the last real one.
    predicting = getattr(model.config.get_text_config(), "num_nextn_predict_layers", None) or 0
    return 0 <= int(layer[2]) - len(layers) < (math.inf if allow_extra_layers else predicting)
