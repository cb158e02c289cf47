"""The steps of export, in order."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn
from torch.fx import GraphModule

from autodeploy.checkpoint.binding import random_recipes, stored_recipes
from autodeploy.checkpoint.recipes import Recipe, Stored, Tensors
from autodeploy.checkpoint.source import Checkpoint
from autodeploy.config import Config
from autodeploy.custom_ops import attention, expert_linear, select_rows
from autodeploy.errors import CheckpointError
from autodeploy.export.attention_sites import canonicalize_attention
from autodeploy.export.hooks import expert_site
from autodeploy.export.normalize import normalize
from autodeploy.export.packing import check_packing, use_position_ids
from autodeploy.export.refusal import refuse
from autodeploy.export.skeleton import build_skeleton
from autodeploy.export.trace import lift, trace
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import op_name, recipe, static_shape, value
from autodeploy.graph.tidy import tidy
from autodeploy.progress import progress

logger = logging.getLogger("autodeploy")

UNSTATED_MAX_SEQ_LEN = 8192
OWN_ATTENTION = "the model never calls transformers' attention interface"


@dataclass(frozen=True)
class Exported:
    """A graph from `(input_ids, position_ids, logit_rows)` to logits [1, rows, vocabulary]."""

    graph: GraphModule
    tensors: Tensors  # what the graph's recipes read
    max_seq_len: int  # the graph is right up to this length
    vocab_size: int

    def copy_graph(self) -> GraphModule:
        """A graph for passes to rewrite, so that one export can serve several pipelines."""
        return GraphModule(self.graph, copy.deepcopy(self.graph.graph))


def export_model(checkpoint: Checkpoint, settings: Config, dtype: torch.dtype) -> Exported:
    max_seq_len = _max_seq_len(checkpoint, settings.max_seq_len)
    with progress("Exporting"):
        model = build_skeleton(checkpoint, dtype, settings.trust_remote_code)
        graph = _canonical_graph(model, max_seq_len)

    # A model that is refused has been by now, before its weights are downloaded.
    if settings.skip_loading_weights:
        tensors: Tensors = {}
        recipes = random_recipes(model)
    else:
        tensors = checkpoint.open_tensors()
        recipes = stored_recipes(model, tensors, checkpoint.model is None, checkpoint.lost_layers)
    _bind(graph, recipes)
    vocab_size = value(graph.graph.output_node().all_input_nodes[0]).shape[-1]
    return Exported(graph, tensors, max_seq_len, vocab_size)


def _max_seq_len(checkpoint: Checkpoint, requested: int | None) -> int:
    limit = getattr(checkpoint.config.get_text_config(), "max_position_embeddings", None)
    if not limit or limit < 0:
        return requested or UNSTATED_MAX_SEQ_LEN
    if requested and requested > limit:
        logger.warning("max_seq_len is %d, the model's max_position_embeddings", limit)
    return min(requested or limit, limit)


def _canonical_graph(model: nn.Module, max_seq_len: int) -> GraphModule:
    module = lift(trace(model, max_seq_len))
    use_position_ids(module)
    canonicalize_attention(module, max_seq_len)
    edit = Editor(module)
    for site in module.graph.find_nodes(op="call_function", target=expert_site):
        edit.at(site).replace(site, edit.call(expert_linear, *site.args))
    tidy(module)
    has_attention = module.graph.find_nodes(op="call_function", target=attention)
    for node in () if has_attention else module.graph.nodes:
        if op_name(node) in ("softmax", "scaled_dot_product_attention"):
            raise refuse(node, OWN_ATTENTION)
    check_packing(module)
    output, logit_rows = module.graph.output_node(), module.graph.find_nodes(op="placeholder")[2]
    (logits,) = output.all_input_nodes
    if not has_attention:
        raise refuse(logits, OWN_ATTENTION)
    if static_shape(value(logits))[:-1] != [1, -1]:
        raise refuse(logits, "the model does not give one row of logits for each token")
    output.args = (Editor(module).call(select_rows, logits, logit_rows),)
    normalize(module)
    return module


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
