import math

import torch
from torch.fx import Node

from autodeploy.checkpoint.recipes import Constant, Table
from autodeploy.graph.nodes import is_symbolic, is_view, recipe, static_shape, token_axis, value
from autodeploy.graph.tidy import ancestors, extract
from autodeploy.transforms import Job, Stage, register_pass

MAX_TABLE_BYTES = 256 << 20


@register_pass(Stage.FUSION)
def tabulate_positions(job: Job) -> None:
    """Compute what depends only on a token's position once, while loading.

    cos(position_ids * inverse_frequencies)  ->  embedding(table, position_ids)
    """
    graph = job.module.graph
    positions = graph.find_nodes(op="placeholder")[1]
    known = {positions: None}  # an ordered set
    for node in graph.nodes:
        computed = node.op == "call_function" and all(n in known for n in node.all_input_nodes)
        if computed or isinstance(recipe(node), Constant):
            known[node] = None

    for node in [node for node in known if any(user not in known for user in node.users)]:
        nodes = ancestors(node)
        if not _is_one_row_per_token(node) or sum(not is_view(n) for n in nodes) < 2:
            continue
        result = value(node)
        shape = (job.exported.max_seq_len, result.shape[-1])
        table = Table(node.name, shape, result.dtype, extract(nodes, [positions], node))
        if table.nbytes > MAX_TABLE_BYTES:
            job.decline(node, f"the table would take {table.nbytes >> 20} MiB; lower max_seq_len")
            continue
        edit = job.edit.at(node)
        rows = edit.call(torch.ops.aten.embedding.default, edit.weight(table), positions)
        rows = edit.reshape(rows, static_shape(result))
        node.replace_all_uses_with(rows, delete_user_cb=lambda user: user not in known)
        job.report.matches += 1


def _is_one_row_per_token(node: Node) -> bool:
    result = value(node)
    if not isinstance(result, torch.Tensor) or token_axis(result) in (None, result.ndim - 1):
        return False
    rows = math.prod(result.shape[:-1])
    return is_symbolic(rows) and rows.node.expr.is_Symbol
