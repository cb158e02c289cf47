"""Turning transformers' renamings and conversions of stored tensors into recipes."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from autodeploy.checkpoint.recipes import Computed, Concatenated, Recipe, Stacked
from autodeploy.errors import CheckpointError, UnsupportedModelError

LAST_NUMBER = re.compile(r"\.(\d+)\.(?!.*\.\d+\.)")


def converted_recipes(
    model: PreTrainedModel, state: Mapping[str, Tensor], stored: Mapping[str, Recipe]
) -> dict[str, Recipe]:
    """A recipe for every stored tensor, under the name that the model would give it."""
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    sources: dict[str, dict[str | None, list[Recipe]]] = defaultdict(lambda: defaultdict(list))
    for key, recipe in stored.items():
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        if name not in state and key in state:
            name, pattern = key, None
        sources[name][pattern].append(replace(recipe, dtype=state.get(name, recipe).dtype))

    converter_of = {pattern: entry for entry in converters for pattern in entry.source_patterns}
    recipes: dict[str, Recipe] = {}
    for name, by_pattern in sources.items():
        first, *others = (recipe for group in by_pattern.values() for recipe in group)
        if name in state and None not in by_pattern:
            converter = converter_of[next(iter(by_pattern))]
            if [type(operation) for operation in converter.operations] == [Chunk]:
                recipes |= _chunks(converter, name, first)
            else:
                recipes[name] = _convert(converter, by_pattern, state[name])
        elif name in state and others:
            raise CheckpointError(f"the checkpoint has both {first.name} and {others[0].name}")
        else:
            recipes[name] = first
    return recipes


def _convert(converter: Any, by_pattern: Mapping[Any, list[Recipe]], wanted: Tensor) -> Recipe:
    groups = [by_pattern[pattern] for pattern in converter.source_patterns if pattern in by_pattern]
    example = groups[0][0].name
    try:
        for operation in converter.operations:
            if type(operation) is MergeModulelist and operation.dim == 0:
                groups = [[_stack(group, len(wanted))] for group in groups]
            elif type(operation) is Concatenate:
                parts = (recipe for group in groups for recipe in sorted(group, key=_by_number))
                groups = [[Concatenated.of(*parts, dim=operation.dim)]]
            else:
                raise UnsupportedModelError(
                    f"transformers applies {type(operation).__name__} to {example} on loading, "
                    "which autodeploy does not; load the model with transformers and pass that"
                )
    except ValueError as error:
        raise CheckpointError(str(error)) from error
    return groups[0][0]


def _by_number(shard: Recipe) -> tuple[int, str]:
    return len(shard.name), shard.name


def _chunks(converter: Any, name: str, whole: Recipe) -> dict[str, Recipe]:
    """Equal parts of one stored tensor. `name` is the first's."""
    targets, dim, shape = converter.target_patterns, converter.operations[0].dim, list(whole.shape)
    shape[dim] //= len(targets)
    return {
        name.replace(targets[0], target): Computed.of(
            _chunk, tuple(shape), whole.dtype, whole, arguments=(len(targets), dim, index)
        )
        for index, target in enumerate(targets)
    }


def _chunk(whole: Tensor, count: int, dim: int, index: int) -> Tensor:
    return whole.chunk(count, dim)[index]


def _stack(group: list[Recipe], count: int) -> Recipe:
    """Stack tensors, such as experts, by the last number in their names."""
    by_name = {recipe.name: recipe for recipe in group}
    names = [LAST_NUMBER.sub(f".{index}.", group[0].name) for index in range(count)]
    if missing := [name for name in names if name not in by_name]:
        raise CheckpointError(f"the checkpoint has no tensor {missing[0]}")
    if spare := by_name.keys() - names:
        raise CheckpointError(f"the checkpoint's tensor {min(spare)} has no place in the model")
    return Stacked.of(*map(by_name.__getitem__, names))
