"""The steps of export, in order."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch.fx import GraphModule

from autodeploy.checkpoint.binding import random_recipes, stored_recipes
from autodeploy.checkpoint.quantization.cache_scales import CacheScales
from autodeploy.checkpoint.quantization.scheme import Scheme
from autodeploy.checkpoint.recipes import Recipe, Stored, Tensors
from autodeploy.checkpoint.source import Checkpoint
from autodeploy.config import Config
from autodeploy.errors import CheckpointError
from autodeploy.export.cache import cache_folder, cached_graph
from autodeploy.export.canonical import canonical_graph
from autodeploy.export.length_rope import has_dynamic_rope
from autodeploy.export.skeleton import build_skeleton
from autodeploy.garbage import collection_paused
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import recipe, value
from autodeploy.graph.tidy import tidy
from autodeploy.progress import progress

logger = logging.getLogger("autodeploy")

UNSTATED_MAX_SEQ_LEN = 8192


@dataclass(frozen=True)
class Exported:
    """A graph from `(input_ids, position_ids, logit_rows)` to logits [1, rows, vocabulary]."""

    graph: GraphModule
    tensors: Tensors  # what the graph's recipes read
    max_seq_len: int  # the graph is right up to this length
    vocab_size: int
    scheme: Scheme = field(default_factory=Scheme)  # the quantization that the config declares
    cache_scales: CacheScales = field(default_factory=dict)

    def copy_graph(self) -> GraphModule:
        """A graph for passes to rewrite, so that one export can serve several pipelines."""
        return GraphModule(self.graph, copy.deepcopy(self.graph.graph))


def export_model(checkpoint: Checkpoint, settings: Config, dtype: torch.dtype) -> Exported:
    max_seq_len = _max_seq_len(checkpoint, settings.max_seq_len)
    with progress("Exporting"), collection_paused():
        model = build_skeleton(checkpoint, dtype, settings.trust_remote_code)
        if checkpoint.model is None and (folder := cache_folder(settings.graph_cache)):
            graph = cached_graph(model, max_seq_len, folder)
        else:
            graph = canonical_graph(model, max_seq_len)

    # A model that is refused has been by now, before its weights are downloaded.
    tensors: Tensors = {}
    cache_scales: CacheScales = {}
    if settings.skip_loading_weights:
        recipes = random_recipes(model)
    else:
        tensors = checkpoint.open_tensors()
        recipes, cache_scales = stored_recipes(model, checkpoint, tensors)
    _bind(graph, recipes)
    vocab_size = value(graph.graph.output_node().all_input_nodes[0]).shape[-1]
    return Exported(graph, tensors, max_seq_len, vocab_size, checkpoint.scheme, cache_scales)


def _max_seq_len(checkpoint: Checkpoint, requested: int | None) -> int:
    config = checkpoint.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", None))
    if not limit or limit < 0:
        return requested or UNSTATED_MAX_SEQ_LEN
    if requested and has_dynamic_rope(config):
        return requested
    if requested and requested > limit:
        logger.warning("max_seq_len is %d, the model's max_position_embeddings", limit)
    return min(requested or limit, limit)


def _bind(module: GraphModule, recipes: Mapping[str, Recipe]) -> None:
    """Swap the model's names for the checkpoint's recipes. Tied weights become one node."""
    edit = Editor(module)
    swaps = []
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(wanted := recipe(node), Stored):
            if wanted.name not in recipes:
                raise CheckpointError(f"the checkpoint has no tensor {wanted.name}")
            swaps.append((node, edit.weight(recipes[wanted.name])))
    for old, new in swaps:
        if new is not old:
            old.replace_all_uses_with(new)
    tidy(module)
    module.recompile()
