"""Recognising the indexer behind the `indices` that sparse attention is given."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from autodeploy.custom_ops import recent, sparse_indices
from autodeploy.export.hooks import causal_topk_site, check_arguments, mask_marker, recent_site
from autodeploy.export.masks import Probe
from autodeploy.export.packing import CASTS, RESHAPES
from autodeploy.export.refusal import refuse
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import (
    arguments,
    behind,
    calls,
    is_symbolic,
    op_name,
    static_shape,
    tensors,
    token_axis,
    value,
)
from autodeploy.graph.tidy import ancestors

aten = torch.ops.aten


def canonical_indices(edit: Editor, indices: Node, max_seq_len: int) -> Node | None:
    """`topk(weights @ relu(q @ k.mT))` as `sparse_indices`, or None if it keeps every token."""
    scores, top_k, group = _selection(behind(indices, CASTS), Probe(indices, max_seq_len))
    if top_k * group >= max_seq_len:
        return None
    unknown = refuse(indices, "the sparse indexer's scores are not a weighted sum of relu(q . k)")
    mixing = _unscaled(behind(scores, RESHAPES))
    summed = calls(mixing, aten.sum.dim_IntList) and arguments(mixing)["dim"] in ([2], [-2])
    if not (summed or op_name(mixing) == "matmul"):
        raise unknown
    relu = mixing.all_input_nodes[-1]
    if op_name(relu) != "relu" or op_name(product := _unscaled(relu.args[0])) != "matmul":
        raise unknown
    q, k = product.all_input_nodes[0], product.all_input_nodes[-1]
    while op_name(k) in ("unsqueeze", "transpose") or _is_upcast(k):
        k = k.all_input_nodes[0]
    heads, width = value(q).shape[-2:]
    shapes = {q: [1, -1, heads, width], k: [1, -1, width], product: [1, -1, heads, -1]}
    shapes |= {} if summed else {mixing.all_input_nodes[0]: [1, -1, 1, heads]}
    if any(static_shape(value(node)) != shape for node, shape in shapes.items()):
        raise unknown
    if group > 1:
        _key_for_groups(edit, k, group)
    weights = None if summed else edit.reshape(mixing.all_input_nodes[0], [1, -1, heads])
    return edit.call(sparse_indices, q, k, weights, top_k, group)


def _selection(indices: Node, probe: Probe) -> tuple[Node, int, int]:
    """The scores among which a causal top-k chooses, its k, and the tokens in each choice."""
    if calls(indices, causal_topk_site):
        scores, top_k, group = arguments(indices).values()
        return scores, top_k, group
    if calls(indices, operator.getitem) and calls(indices.args[0], aten.topk.default):
        masked, k, dim, largest, _ = arguments(indices.all_input_nodes[0]).values()
        if calls(masked, aten.add.Tensor) and dim in (-1, 2) and largest and indices.args[1] == 1:
            marker = behind(masked.all_input_nodes[-1], {"select", "slice", "alias"})
            if calls(marker, mask_marker) and probe.gives(probe.allowed(marker), None, None):
                top_k = int(probe.compute(k)) if isinstance(k, Node) else k
                return masked.all_input_nodes[0], top_k, 1
    raise refuse(indices, "attention's `indices` are not a causal top-k of an indexer's scores")


def _key_for_groups(edit: Editor, k: Node, group: int) -> None:
    """`_groups` is right only if its result goes to the indexer's keys, alone and nowhere else."""
    sources = ancestors(k, stop=lambda node: calls(node, recent_site) or is_symbolic(value(node)))
    chain = {n for n in sources if any(token_axis(x) is not None for x in tensors(value(n)))}
    sites = [node for node in chain if calls(node, recent_site)]
    closed = len(k.users) == 1 and all(chain.issuperset(node.users) for node in chain - {k})
    others = any(node.op == "placeholder" for node in chain)
    if others or not closed or [site.args[1] for site in sites] != [group]:
        raise refuse(k, "a sparse indexer's key for a group is not a function of that group alone")
    edit.replace(sites[0], Editor(edit.module).at(sites[0]).call(recent, *sites[0].args))


def _unscaled(node: Any) -> Node:
    """The node behind any positive factors, which change no order."""
    while calls(node, aten.mul.Tensor, aten.div.Tensor):
        if not isinstance(node.args[1], int | float) or node.args[1] <= 0:
            break
        node = node.args[0]
    return node


def _is_upcast(node: Node) -> bool:
    return op_name(node) in CASTS and value(node).dtype == torch.float32


def _compact_keys(keys: Tensor, attention_mask: Tensor, **others: Any) -> Tensor:
    check_arguments("a sparse indexer", others)
    return keys  # there is no padding to remove


def _select(scores: Tensor, attention_mask: Tensor, budget: int, **others: Any) -> Tensor:
    check_arguments("a sparse indexer", others)
    return causal_topk_site(scores, budget, 1)


def _groups(
    states: Tensor, attention_mask: Tensor, group_size: int, tail: None = None, **others: Any
) -> tuple[Tensor, None]:
    """The group that ends at each token, so that what follows is token-wise. Most go unused."""
    if others.pop("overlap_groups", 0):
        raise NotImplementedError("keys are compressed in groups of tokens that overlap")
    check_arguments("a sparse indexer", others)
    return recent_site(states, group_size), None


def _select_groups(
    scores: Tensor, attention_mask: Tensor, budget: int, group_size: int,
    include_tail: bool = True, **others: Any,
) -> Tensor:  # fmt: skip
    check_arguments("a sparse indexer", others)
    if not include_tail:
        raise NotImplementedError("a sparse indexer leaves out the unfinished group")
    return causal_topk_site(scores, budget // group_size, group_size)


def _no_mask(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> None:
    return None  # attention is given the indices themselves too


STAND_INS = {
    "prepare_indexer_keys": _compact_keys,
    "select_indexer_tokens": _select,
    "prepare_compression_groups": _groups,
    "select_compression_indices": _select_groups,
    "build_attention_mask_from_topk": _no_mask,
}
