"""Whole-graph housekeeping."""

from collections.abc import Callable, Hashable, Iterable

import torch
from torch.fx import Graph, GraphModule, Node

from autodeploy.graph.nodes import recipe


def tidy(module: GraphModule) -> None:
    """Erase dead nodes and weights, and move any node that precedes its inputs after them."""
    _sort(module.graph)
    for node in reversed(module.graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            module.graph.erase_node(node)
    used = {node.target for node in module.graph.find_nodes(op="get_attr")}
    for name in [name for name in module._buffers if name not in used]:
        delattr(module, name)


def _sort(graph: Graph) -> None:
    placed: set[Node] = set()

    def pull_up(node: Node) -> None:
        placed.add(node)
        for source in node.all_input_nodes:
            if source not in placed:
                node.prepend(source)
                pull_up(source)

    for node in list(graph.nodes):
        pull_up(node)


def merge_duplicates(graph: Graph) -> None:
    """Make equal calls on equal inputs one call."""
    first: dict[Hashable, Node] = {}
    for node in list(graph.nodes):
        if node.op == "call_function":
            # Node names are unique, and `repr` keeps 1, 1.0 and True apart.
            twin = first.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
            if twin is not node:
                node.replace_all_uses_with(twin)
                graph.erase_node(node)


def ancestors(node: Node, stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """`node` and all that it is computed from, in graph order, but nothing behind a `stop`."""
    found, queue = {node}, [node]
    while queue:
        latest = queue.pop()
        sources = set() if stop(latest) else set(latest.all_input_nodes) - found
        found |= sources
        queue += sources
    return sorted(found)


def extract(nodes: Iterable[Node], inputs: list[Node], result: Node | list[Node]) -> GraphModule:
    """A runnable copy of part of a graph. Any weights among `nodes` must be constants."""
    root, graph = torch.nn.Module(), Graph()
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        if node not in copies:
            if constant := recipe(node):
                root.register_buffer(
                    str(node.target), constant.materialize({}, torch.device("cpu"))
                )
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
    graph.output(torch.fx.node.map_arg(result, copies.__getitem__))
    return GraphModule(root, graph)
