"""Recognising the indexer behind the `indices` that sparse attention is given."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from autodeploy.custom_ops import sparse_indices
from autodeploy.export.hooks import causal_topk_site, mask_marker
from autodeploy.export.masks import Probe
from autodeploy.export.packing import CASTS, RESHAPES
from autodeploy.export.refusal import refuse
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import arguments, calls, op_name, static_shape, value

aten = torch.ops.aten


def canonical_indices(edit: Editor, indices: Node, max_seq_len: int) -> Node | None:
    """`topk(weights @ relu(q @ k.mT))` as `sparse_indices`, or None if it keeps every token."""
    scores, top_k = _selection(_behind(indices, CASTS), Probe(indices, max_seq_len))
    if top_k >= max_seq_len:
        return None
    unknown = refuse(indices, "the sparse indexer's scores are not a weighted sum of relu(q . k)")
    mixing = _behind(scores, RESHAPES)
    if op_name(mixing) != "matmul" or op_name(relu := mixing.all_input_nodes[-1]) != "relu":
        raise unknown
    product = relu.all_input_nodes[0]
    while calls(product, aten.mul.Tensor) and _is_positive(product.args[1]):
        product = product.all_input_nodes[0]  # which changes no order
    if op_name(product) != "matmul":
        raise unknown
    weights, q = mixing.all_input_nodes[0], product.all_input_nodes[0]
    k = product.all_input_nodes[-1]
    while op_name(k) in ("unsqueeze", "transpose") or _is_upcast(k):
        k = k.all_input_nodes[0]
    heads, width = value(q).shape[-2:]
    expected = [1, -1, heads, width], [1, -1, width], [1, -1, 1, heads], [1, -1, heads, -1]
    if tuple(static_shape(value(x)) for x in (q, k, weights, product)) != expected:
        raise unknown
    return edit.call(sparse_indices, q, k, edit.reshape(weights, [1, -1, heads]), top_k)


def _selection(indices: Node, probe: Probe) -> tuple[Node, int]:
    """The scores among which a causal top-k chooses, and its k."""
    if calls(indices, causal_topk_site):
        return arguments(indices)["scores"], arguments(indices)["top_k"]
    if calls(indices, operator.getitem) and calls(indices.args[0], aten.topk.default):
        masked, k, dim, largest, _ = arguments(indices.all_input_nodes[0]).values()
        if calls(masked, aten.add.Tensor) and dim in (-1, 2) and largest and indices.args[1] == 1:
            marker = _behind(masked.all_input_nodes[-1], {"select", "slice", "alias"})
            if calls(marker, mask_marker) and probe.gives(probe.allowed(marker), None, None):
                return masked.all_input_nodes[0], int(probe.compute(k)) if isinstance(
                    k, Node
                ) else k
    raise refuse(indices, "attention's `indices` are not a causal top-k of an indexer's scores")


def _behind(node: Node, names: set[str]) -> Node:
    while op_name(node) in names:
        node = node.all_input_nodes[0]
    return node


def _is_positive(factor: object) -> bool:
    return isinstance(factor, int | float) and factor > 0


def _is_upcast(node: Node) -> bool:
    return op_name(node) in CASTS and value(node).dtype == torch.float32


def _compact_keys(keys: Tensor, attention_mask: Tensor, **others: Any) -> Tensor:
    return keys  # there is no padding to remove


def _select(scores: Tensor, attention_mask: Tensor, budget: int, **others: Any) -> Tensor:
    return causal_topk_site(scores, budget)


def _no_mask(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> None:
    return None  # attention is given the indices themselves too


STAND_INS = {
    "prepare_indexer_keys": _compact_keys,
    "select_indexer_tokens": _select,
    "build_attention_mask_from_topk": _no_mask,
}
