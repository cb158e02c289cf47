"""Turning what a graph computes from weights alone into a weight."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from autodeploy.checkpoint.recipes import Computed, Recipe
from autodeploy.graph.nodes import recipe, value
from autodeploy.graph.tidy import ancestors, extract


def computed_recipe(node: Node) -> Recipe | None:
    """A recipe for the node's result, or None if that depends on the graph's inputs."""
    if stored := recipe(node):
        return stored
    nodes = ancestors(node)
    if any(source.op == "placeholder" for source in nodes):
        return None
    weights, result = [source for source in nodes if recipe(source)], value(node)
    sources = tuple(weight.meta["recipe"] for weight in weights)
    name, program = sources[0].name if sources else node.name, extract(nodes, weights, node)
    return Computed(name, tuple(result.shape), result.dtype, _run_on_cpu, sources, (program,))


def _run_on_cpu(*arguments: Any) -> Tensor:
    """Export wrote the CPU into ops that create tensors."""
    *sources, program = arguments
    return program(*(source.cpu() for source in sources))
