import operator

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from autodeploy.custom_ops import add_rms_norm, gated_activation, linear, moe, rms_norm, select_rows
from autodeploy.custom_ops.collectives import COLLECTIVES
from autodeploy.graph.nodes import calls, is_pointwise, static_shape, token_axis, value
from autodeploy.transforms import Job, Stage, register_pass

aten = torch.ops.aten

ROW_WISE = (
    linear, moe, rms_norm, add_rms_norm, gated_activation, operator.getitem, *COLLECTIVES,
    aten.linear.default, aten.layer_norm.default, aten.to.dtype,
)  # fmt: skip


@register_pass(Stage.FUSION)
def gather_logits_before_lm_head(job: Job) -> None:
    """Run what follows the last attention only for the tokens whose logits are needed.

    select_rows(lm_head(mlp(x)))  ->  lm_head(mlp(select_rows(x)))
    """
    (selection,) = job.calls_of(select_rows)
    logits, rows = selection.all_input_nodes
    tail = {selection}
    for node in reversed(job.module.graph.nodes):
        if node.users and tail.issuperset(node.users) and _is_row_wise(node):
            tail.add(node)
    tail -= {n for n in tail if calls(n, operator.getitem) and n.args[0] not in tail}
    if logits not in tail:
        job.decline(logits, "the logits do not come from ops that each work on one row")
        return

    edit, selected = job.edit, {}

    def select(node: Node) -> Node:
        if node not in selected:
            selected[node] = edit.call(select_rows, node, rows) if _per_token(node) else node
        return selected[node]

    for node in sorted(tail - {selection}):
        selected[node] = edit.at(node).repeat(node, select)
    edit.replace(selection, selected[logits])
    job.report.matches += 1


def _per_token(node: Node) -> list[torch.Tensor]:
    tensors = (leaf for leaf in tree_leaves(value(node)) if isinstance(leaf, torch.Tensor))
    return [tensor for tensor in tensors if token_axis(tensor) is not None]


def _is_row_wise(node: Node) -> bool:
    if not (calls(node, *ROW_WISE) or is_pointwise(node)):
        return False
    tensors = [tensor for n in (node, *node.all_input_nodes) for tensor in _per_token(n)]
    return bool(tensors) and all(static_shape(tensor)[:-1] == [1, -1] for tensor in tensors)
