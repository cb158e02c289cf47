"""The parts of a graph that are worth showing: one layer of each kind, and what is outside them."""

import operator
import os
from collections import defaultdict
from typing import NamedTuple

from torch import SymInt
from torch.fx import GraphModule, Node

from autodeploy.debug.ops import backend_of, layer_of, parts_of, reference_of
from autodeploy.graph.listing import call_of, type_of
from autodeploy.graph.nodes import calls, is_view, op_name, origin, value
from autodeploy.transforms.report import any_layer, as_ranges

OUTSIDE = "outside the layers"


class Box(NamedTuple):
    name: str
    kind: str  # input, view, aten or custom
    label: str
    detail: str = ""
    tooltip: str = ""
    inputs: tuple[str, ...] = ()


class Views:
    """An observer that keeps the boxes of each view, after each pass that changed the graph."""

    def __init__(self, exported: GraphModule) -> None:
        modules = defaultdict(set)  # layers of one kind have the same modules
        for node in exported.graph.nodes:
            if layer := layer_of(node):
                modules[layer].add(any_layer(origin(node).module))
        kinds = defaultdict(list)
        for layer, paths in modules.items():
            kinds[frozenset(paths)].append(layer)
        self._titles: dict[str | None, str] = {}
        for layers in sorted(kinds.values(), key=len, reverse=True):
            shown = layers[(len(layers) - 1) // 2]  # the first and the last layer are untypical
            numbers = as_ranges(int(layer.rpartition(".")[2]) for layer in layers)
            self._titles[shown] = f"{shown} (one of {numbers})" if layers[1:] else shown
        self._titles[None] = OUTSIDE
        self.after: dict[str, dict[str, list[Box]]] = {}

    def split(self, module: GraphModule) -> dict[str, list[Node]]:
        views: dict[str, list[Node]] = {title: [] for title in self._titles.values()}
        for node in module.graph.nodes:
            if node.op == "call_function" and (title := self._titles.get(layer_of(node))):
                views[title].append(node)
        return views

    def observe(self, name: str, module: GraphModule) -> None:
        self.after[name] = {title: _boxes(nodes) for title, nodes in self.split(module).items()}


def _boxes(nodes: list[Node]) -> list[Box]:
    boxes: dict[str, Box] = {}

    def source_of(node: Node) -> str | None:
        while calls(node, operator.getitem):
            node = node.all_input_nodes[0]
        if node.name in boxes:
            return node.name
        if node.op == "get_attr" or isinstance(value(node), SymInt):
            return None
        if node.op == "placeholder" and not hasattr(value(node), "shape"):
            return None  # the step and the caches
        label = node.name if node.op == "placeholder" else layer_of(node) or origin(node).module
        return boxes.setdefault(f"<{label}>", Box(f"<{label}>", "input", label)).name

    for node in nodes:
        if calls(node, operator.getitem) or isinstance(value(node), SymInt):
            continue
        inputs = tuple(dict.fromkeys(filter(None, map(source_of, node.all_input_nodes))))
        place = origin(node)
        tooltip = f"{node.name}: {type_of(node)} = {call_of(node)}\n"
        tooltip += f"{place.module}, {os.path.basename(place.source)}"
        kind, label, detail = "view" if is_view(node) else "aten", op_name(node), ""
        if reference_of(node):
            kind, detail = "custom", " + ".join(parts_of(node)) or type_of(node)
            label += f" · {backend_of(node)}" * ("implementation" in node.meta)
        boxes[node.name] = Box(node.name, kind, label, detail, tooltip, inputs)
    return list(boxes.values())
