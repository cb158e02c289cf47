"""Giving each token its position in its own request, however the model spells that."""

import math
import operator

import torch
from torch.fx import GraphModule, Node

from autodeploy.export.packing import CASTS
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import (
    arguments,
    behind,
    calls,
    fake_arguments,
    is_symbolic,
    op_name,
    static_shape,
    token_axis,
    value,
)

aten = torch.ops.aten


def use_position_ids(module: GraphModule) -> None:
    """Read the token count from `position_ids`, and the positions too.

    Within one request `arange(T)` is the tokens' positions, which packing must keep. So is
    `ones(T).cumsum() - 1`, and `table[:T]` has a row for each.
    """
    edit = Editor(module)
    positions = module.graph.find_nodes(op="placeholder")[1]
    for node in list(module.graph.nodes):
        if node.op == "call_function" and not node._erased:
            if op_name(node) == "sym_size" and _is_tokens(value(node), positions):
                node.args = positions, 1
            elif (simpler := _respell(edit.at(node), node, positions)) is not None:
                edit.replace(node, simpler)


def _is_tokens(size: object, positions: Node) -> bool:
    return is_symbolic(size) and size.node.expr == value(positions).shape[1].node.expr


def _respell(edit: Editor, node: Node, positions: Node) -> Node | None:
    name, result = op_name(node), node.meta.get("val")
    if not isinstance(result, torch.Tensor) or token_axis(result) is None:
        return None

    def counting_from(start: int, dtype: torch.dtype) -> Node:
        flat = edit.cast(edit.reshape(positions, [-1]), dtype)
        return edit.call(aten.add.Tensor, flat, start) if start else flat

    if (
        calls(node, operator.getitem)
        and op_name(split := node.all_input_nodes[0]) == "tensor_split"
    ):
        whole = split.all_input_nodes[0]
        return whole if str(value(whole).shape) == str(result.shape) else None
    if name == "cat" and len(arguments(node)["tensors"]) == 1:
        return node.all_input_nodes[0]
    if name not in ("arange", "cumsum", "slice"):
        return None
    args = fake_arguments(node)
    if not _is_tokens(result.shape[args.get("dim", 0)], positions):
        return None
    source, shape = node.all_input_nodes[0], static_shape(result)
    if name == "cumsum":
        ones = op_name(behind(source, CASTS)) in ("ones", "ones_like", "new_ones")
        counts = ones and math.prod(shape) == -1
        return edit.reshape(counting_from(1, result.dtype), shape) if counts else None
    if name == "slice" and _is_tokens(args["self"].shape[args["dim"]], positions):
        return source
    start = args.get("start") or 0
    if is_symbolic(start) or args.get("step", 1) != 1:
        return None
    if name == "arange":
        return counting_from(start, result.dtype)
    if is_symbolic(args["self"].shape[args["dim"]]) or start < 0:
        return None
    rows = counting_from(int(start), torch.int64)
    return edit.call(aten.index_select.default, source, args["dim"], rows)
