"""What the tools ask about a graph's nodes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from autodeploy.custom_ops.linear import prologue
from autodeploy.custom_ops.registry import OPS, Arguments
from autodeploy.custom_ops.routing import route
from autodeploy.formats import Format
from autodeploy.graph.nodes import origin
from autodeploy.transforms.report import INDEX

STEP, CACHES = 3, 4  # among a graph's inputs; any later ones hold other state


def reference_of(node: Node) -> Callable[..., Any] | None:
    """The custom op that a node calls, whichever implementation it is bound to."""
    if (bound := node.meta.get("implementation")) is None:
        return node.target if callable(node.target) and node.target in OPS else None
    # By identity, since a plugin that is edited and loaded again declares equal implementations.
    declaring = (f for f, op in OPS.items() if any(bound is i for i in op.implementations))
    return next(f for f in declaring if getattr(bound.load(), f.__name__, None) is node.target)


def backend_of(node: Node) -> str:
    if "implementation" in node.meta:
        return node.meta["implementation"].name
    return "reference" if node.target in OPS else "torch"


def formats_of(node: Node) -> list[Format]:
    """Those of the quantized weights that it takes."""
    leaves = tree_leaves(node.args, is_leaf=lambda given: isinstance(given, Format))
    return list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Format)))


def parts_of(node: Node) -> list[str]:
    """The optional parts that a custom op has taken on, such as a norm or a weight format."""
    if reference_of(node) is None:
        return []
    parts = (part if isinstance(part, str) else name for name, part in node.kwargs.items() if part)
    return [*map(str, formats_of(node)), *parts]


def layer_of(node: Node) -> str | None:
    """Such as "model.layers.3"."""
    index = INDEX.search(path := origin(node).module)
    return path[: index.end()] if index else None


def choices_of(args: Arguments) -> tuple[Tensor, Tensor]:
    """The experts that each token of an MoE call takes, and their weights, by the reference."""
    if args["router"] is None:
        return args["ids"], args["weights"]
    normed, _ = prologue(args["x"], args["addend"], args["norm"])
    return route(normed.flatten(0, -2), args["router"])
