"""One spelling for each cast, reshape and slice, and no node for what does nothing."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from autodeploy.checkpoint.recipes import Constant
from autodeploy.export.packing import CASTS, COPIES, RESHAPES
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import alike, arguments, calls, op_name, recipe, static_shape, value
from autodeploy.graph.tidy import tidy

aten = torch.ops.aten

SPLITS = ("split", "split_with_sizes", "chunk")
IDENTITIES = {aten.mul.Tensor: 1, aten.div.Tensor: 1, aten.add.Tensor: 0}


def normalize(module: GraphModule) -> None:
    """Afterwards `dim` arguments count from the end, and slices have explicit bounds."""
    edit = Editor(module)
    for node in list(module.graph.nodes):
        if node.op == "call_function" and not node._erased:
            simpler = _respell(edit.at(node), node)
            if simpler is not None:
                edit.replace(node, simpler)
    tidy(module)


def _respell(edit: Editor, node: Node) -> Node | None:
    name, result = op_name(node), node.meta.get("val")
    if not isinstance(result, torch.Tensor) or not node.all_input_nodes:
        return None
    x, shape = node.all_input_nodes[0], static_shape(result)
    if name in COPIES:
        return x
    if name in CASTS:
        return edit.cast(x, result.dtype)
    if name in RESHAPES and 0 not in shape and value(x).dtype == result.dtype:
        return edit.reshape(x, shape)
    if name in ("expand", "broadcast_to") and static_shape(value(x)) == shape:
        return x
    if name == "broadcast_to":
        node.target = aten.expand.default
    if name in ("permute", "transpose"):
        return _as_one_permutation(node)
    if name == "matmul":
        return _as_linear(edit, *node.args)
    if calls(node, aten.add.Tensor) and "was_matmul" in x.meta and len(x.users) == 1:
        return _as_bias(edit, node, x)
    if name == "index":
        return _index_as_slice(edit, node)
    if node.target in IDENTITIES and node.args[1] == IDENTITIES[node.target]:
        return edit.cast(x, result.dtype)
    if calls(node, operator.getitem) and op_name(x) in SPLITS:
        dim, index = arguments(x)["dim"], arguments(node)["b"]
        start = sum(piece.shape[dim] for piece in value(x)[:index])
        return _slice(edit, x.all_input_nodes[0], dim, start, start + shape[dim], 1)
    if name == "slice":
        _, dim, start, end, step = arguments(node).values()
        if static_shape(value(x)) == shape:
            return x
        return _slice(edit, x, dim, *slice(start, end, step).indices(value(x).shape[dim]))
    if name == "copy" and alike(source := node.all_input_nodes[-1], node):
        return source
    if name == "slice_scatter":
        return _as_cat(edit, node)
    if name in ("concat", "concatenate"):
        name, node.target = "cat", aten.cat.default
    if name in ("cat", "stack"):
        parts, dim = arguments(node).values()
        parts = [part for part in parts if name == "stack" or 0 not in static_shape(value(part))]
        if name == "cat" and len(parts) == 1:
            return edit.cast(parts[0], result.dtype)
        node.args, node.kwargs = (parts or node.args[0], dim % result.ndim - result.ndim), {}
    elif calls(node, aten.mean.dim) and arguments(node)["dim"] == [value(x).ndim - 1]:
        node.update_arg(1, [-1])
    return None


def _as_one_permutation(node: Node) -> Node | None:
    """Permutations in a row become one, and a `transpose` if they swap two dimensions."""
    x, order = node, list(range(value(node).ndim))
    while calls(x, aten.permute.default, aten.transpose.int):
        dims = list(range(len(order)))
        if calls(x, aten.permute.default):
            dims = [dims[dim] for dim in arguments(x)["dims"]]
        else:
            _, a, b = arguments(x).values()
            dims[a], dims[b] = dims[b], dims[a]
        x, order = x.all_input_nodes[0], [dims[dim] for dim in order]
    moved = [place for place, dim in enumerate(order) if place != dim]
    if not moved:
        return x
    swap = len(moved) == 2
    node.target = aten.transpose.int if swap else aten.permute.default
    node.args, node.kwargs = (x, *moved) if swap else (x, order), {}
    return None


def _as_linear(edit: Editor, left: Any, right: Any) -> Node | None:
    """`x @ weight.T`, and `weight @ x.mT`, which models with channels before tokens write."""
    if op_name(right) in ("t", "numpy_T") and recipe(right.args[0]) and value(right).ndim == 2:
        product = edit.call(aten.linear.default, left, right.args[0])
        product.meta["was_matmul"] = True  # so its bias is yet to be added
        return product
    swapped = calls(right, aten.transpose.int) and right.args[1:] == (1, 2)
    if swapped and recipe(left) and (value(left).ndim, value(right).ndim) == (2, 3):
        product = edit.call(aten.linear.default, right.args[0], left)
        return edit.call(aten.transpose.int, product, 1, 2)
    return None


def _as_bias(edit: Editor, node: Node, product: Node) -> Node | None:
    (x, weight, _), (_, added, alpha) = arguments(product).values(), arguments(node).values()
    if alpha != 1 or not recipe(added) or not alike(node, product):
        return None
    fits = (value(added).shape, value(added).dtype) == (value(weight).shape[:1], value(x).dtype)
    return edit.call(aten.linear.default, x, weight, added) if fits else None


def _index_as_slice(edit: Editor, node: Node) -> Node | None:
    """`x[..., [i], :]`, which would copy."""
    x, (*whole, index) = arguments(node).values()
    constant = recipe(index)
    if any(whole) or not isinstance(constant, Constant):
        return None
    if (constant.shape, constant.dtype) != ((1,), torch.int64):
        return None
    start = int(constant.materialize({}, torch.device("cpu"))) % value(x).shape[len(whole)]
    return _slice(edit, x, len(whole), start, start + 1, 1)


def _as_cat(edit: Editor, node: Node) -> Node | None:
    """Writes that fill a tensor's last dimension from left to right are a concatenation."""
    parts: list[Node] = []
    width = unfilled = value(node).shape[-1]
    while unfilled and op_name(node) == "slice_scatter":
        node, part, dim, *bounds = arguments(node).values()
        start, end, step = slice(*bounds).indices(width)
        if dim not in (-1, value(node).ndim - 1) or (end, step) != (unfilled, 1):
            return None
        parts, unfilled = [edit.cast(part, value(node).dtype), *parts], start
    return None if unfilled else edit.call(aten.cat.default, parts, -1)


def _slice(edit: Editor, x: Node, dim: int, start: int, end: int, step: int) -> Node:
    rank = value(x).ndim
    return edit.call(aten.slice.Tensor, x, dim % rank - rank, start, end, step)
