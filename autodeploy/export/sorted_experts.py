"""Experts that sort their rows by expert, multiply each run by its matrix, and put them back.

    order = sort(ids); zeros.index_add(order // top_k, f(x[order // top_k]))  ->  sum(f(x))

Without the sorting, each run's product becomes part of one `expert_linear`.
"""

import contextlib
import functools
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from autodeploy.custom_ops import expert_linear
from autodeploy.export.packing import CASTS, RESHAPES
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import (
    arguments,
    behind,
    calls,
    is_pointwise,
    op_name,
    recipe,
    static_shape,
    value,
)

aten = torch.ops.aten


class NotRecognised(Exception):
    """The graph is left as it is, for the packing check to refuse."""


def unsort_experts(module: GraphModule) -> None:
    edit = Editor(module)
    for node in module.graph.find_nodes(op="call_function", target=aten.index_add.default):
        zeros, dim, index, rows, alpha = arguments(node).values()
        order = index.args[0] if op_name(index) == "div" else index
        if (op_name(zeros), dim, alpha) == ("zeros", 0, 1) and _item(order) == ("sort", 1):
            with contextlib.suppress(NotRecognised):
                edit.replace(node, _Unsorter(edit.at(node), order).put_back(index, rows))


def _item(node: Node) -> tuple[str, Any] | None:
    """Which result of which op it is."""
    is_item = calls(node, operator.getitem)
    return (op_name(node.all_input_nodes[0]), node.args[1]) if is_item else None


def _require(condition: object) -> None:
    if not condition:
        raise NotRecognised


class _Unsorter:
    def __init__(self, edit: Editor, order: Node) -> None:
        sort = arguments(order.all_input_nodes[0])
        self._edit, self._order, self._ids = edit, order, behind(sort["self"], RESHAPES)
        _require(value(order).ndim == 1 and not sort["descending"])
        _require(_item(self._ids) == ("topk", 1) and static_shape(value(self._ids))[:-1] == [-1])
        self._top_k = value(self._ids).shape[1]
        self.unsorted = functools.cache(self._unsorted)

    def put_back(self, index: Node, rows: Node) -> Node:
        if index is self._order:
            return self.unsorted(rows)
        _require(self._picks_tokens(index) and calls(rows, aten.mul.Tensor))
        _require(len(rows.all_input_nodes) == 2)
        factors = (
            self._edit.reshape(self.unsorted(x), [-1, self._top_k, value(x).shape[1]])
            for x in rows.all_input_nodes
        )
        return self._edit.call(
            aten.sum.dim_IntList, self._edit.call(aten.mul.Tensor, *factors), [1]
        )

    def _picks_tokens(self, index: Node) -> bool:
        rounds = calls(index, aten.div.Tensor_mode) and arguments(index)["rounding_mode"]
        return bool(rounds) and index.args == (self._order, self._top_k)

    def _unsorted(self, node: Node) -> Node:
        """What `node` would be if its rows were in the order of the ids."""
        if calls(node, aten.index.Tensor) and arguments(node)["indices"] == [self._order]:
            return node.all_input_nodes[0]
        if calls(node, aten.cat.default):
            return self._product(node)
        along_columns = op_name(node) in ("chunk", "unsqueeze") and arguments(node)["dim"] in (
            1,
            -1,
        )
        _require(along_columns or is_pointwise(node) or calls(node, operator.getitem))
        return self._edit.repeat(node, self.unsorted)

    def _product(self, joined: Node) -> Node:
        """`cat([linear(run, weight[i]) for i, run in enumerate(rows.split(counts))])`"""
        products, dim = arguments(joined).values()
        _require(dim == 0 and all(calls(product, aten.linear.default) for product in products))
        _require(all(x.args for x in products[0].args[:2]))
        split, weight = (x.args[0] for x in products[0].args[:2])
        _require(calls(split, aten.split_with_sizes.default) and recipe(weight))
        rows, counts, dim = arguments(split).values()
        _require(dim == 0 and len(counts) == len(products) == len(value(weight)))
        for expert, product in enumerate(products):
            run, matrix, bias = arguments(product).values()
            _require(run.args == (split, expert) and bias is None)
            _require(calls(matrix, aten.select.int) and matrix.args == (weight, 0, expert))
            self._check_count(counts[expert], expert)
        per_token = calls(rows, aten.index.Tensor) and self._picks_tokens(rows.args[1][0])
        x = rows.args[0] if per_token else self.unsorted(rows)
        return self._edit.call(expert_linear, x, self._ids, weight, None, False)

    def _check_count(self, count: Any, expert: int) -> None:
        """It must be `zeros.scatter(1, ids, 1).sum(0)[expert]`."""
        _require(isinstance(count, Node) and op_name(count) in ("item", "_local_scalar_dense"))
        entry = count.args[0]
        _require(_item(entry) == ("unbind", expert) or entry.args[1:] == (0, expert))
        total = behind(entry, {"getitem", "unbind", "select"})
        _require(calls(total, aten.sum.dim_IntList) and total.args[1:] == ([0],))
        marks = behind(total.all_input_nodes[0], CASTS)
        _require(calls(marks, aten.scatter.value) and marks.args[1:] == (1, self._ids, 1))
        _require(op_name(marks.all_input_nodes[0]) == "zeros")
