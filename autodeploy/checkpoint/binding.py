"""Giving each of a model's tensors a recipe, and checking the checkpoint against the model."""

import re

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from autodeploy.checkpoint.recipes import Random, Recipe, Stored, Tensors
from autodeploy.errors import CheckpointError, UnsupportedModelError

UNQUANTIZED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def stored_recipes(
    model: PreTrainedModel, tensors: Tensors, rename: bool, allow_extra_layers: bool
) -> dict[str, Recipe]:
    """Recipes for the model's state. `rename` applies transformers' renamings of stored names."""
    state = model.state_dict()
    keys = _rename(model, state, tensors) if rename else {name: name for name in tensors}
    for name, key in keys.items():
        if name not in state and not _is_beside_the_point(model, name, allow_extra_layers):
            raise CheckpointError(f"the checkpoint's tensor {key} has no place in the model")

    for copy, original in _ties(model).items():
        if original not in keys and copy in keys:
            keys[original] = keys[copy]
        # As in transformers, a tie in the config yields to stored tensors that differ.
        if original in keys and (
            copy not in keys or _same(tensors[keys[copy]], tensors[keys[original]])
        ):
            keys[copy] = keys[original]

    recipes: dict[str, Recipe] = {}
    for name, wanted in state.items():
        if name not in keys:
            continue  # an error only if the graph turns out to need it
        key, stored = keys[name], tensors[keys[name]]
        if wanted.is_floating_point() and stored.dtype not in UNQUANTIZED:
            raise CheckpointError(f"{key} is stored as {stored.dtype}, a quantized format")
        if stored.shape != wanted.shape:
            raise CheckpointError(
                f"{key} has shape {list(stored.shape)}, but the config needs {list(wanted.shape)}"
            )
        recipes[name] = Stored(key, tuple(wanted.shape), wanted.dtype)
    return recipes


def random_recipes(model: PreTrainedModel) -> dict[str, Recipe]:
    """Matrices at standard deviation 0.02, embeddings at 1, norm weights 1, and the rest 0."""
    recipes: dict[str, Recipe] = {}
    for name, wanted in model.state_dict().items():
        owner, _, attribute = name.rpartition(".")
        if isinstance(model.get_submodule(owner), nn.Embedding):
            mean, std = 0.0, 1.0
        elif wanted.ndim > 1:
            mean, std = 0.0, 0.02
        else:
            mean, std = float(attribute == "weight"), 0.0
        recipes[name] = Random(name, tuple(wanted.shape), wanted.dtype, mean, std)
    return recipes | {copy: recipes[original] for copy, original in _ties(model).items()}


def _ties(model: PreTrainedModel) -> dict[str, str]:
    return model.get_expanded_tied_weights_keys(all_submodels=True)


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (a.data_ptr() == b.data_ptr() or torch.equal(a, b))


def _rename(model: PreTrainedModel, state: dict[str, Tensor], tensors: Tensors) -> dict[str, str]:
    """Map the model's name for each stored tensor to its name in the checkpoint."""
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    keys: dict[str, str] = {}
    for key in tensors:
        name, converted = rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        if name not in state and key in state:
            name, converted = key, None
        if converted is not None:
            raise UnsupportedModelError(
                f"transformers splits, merges or permutes {key} on loading, which autodeploy "
                "does not; load the model with transformers and pass the object"
            )
        if keys.setdefault(name, key) != key:
            raise CheckpointError(f"the checkpoint has both {keys[name]} and {key} for {name}")
    return keys


def _is_beside_the_point(model: PreTrainedModel, name: str, allow_extra_layers: bool) -> bool:
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq$"]
    if any(re.search(pattern, name) for pattern in patterns):
        return True
    if name in dict(model.named_buffers()):  # the model computes it
        return True
    layer = re.match(r"(.*?)\.(\d+)\.", name)
    if layer is None or not allow_extra_layers:
        return False
    layers = dict(model.named_modules()).get(layer[1])
    return isinstance(layers, nn.ModuleList) and int(layer[2]) >= len(layers)
