"""Questions about one node."""

import functools
import inspect
import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from autodeploy.checkpoint.recipes import Recipe

NOT_MODEL_CODE = (Path(torch.__file__).parent, Path(__file__).parents[1])
REQUIRED = inspect.Parameter.empty
FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def value(node: Node) -> Any:
    """The node's result: fake tensors or a symbolic size."""
    return node.meta["val"]


def recipe(node: Any) -> Recipe | None:
    """The recipe of a weight, and None for anything else."""
    return node.meta.get("recipe") if isinstance(node, Node) else None


def calls(node: Any, *targets: object) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def op_name(node: Node) -> str:
    """The name of an op without its overload, such as `add`."""
    return getattr(getattr(node.target, "overloadpacket", node.target), "__name__", node.op)


def behind(node: Node, names: Container[str]) -> Node:
    """The first node that is none of these ops, going back through first inputs."""
    while op_name(node) in names:
        node = node.all_input_nodes[0]
    return node


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_view(node: Node) -> bool:
    """Whether the node usually launches no kernel. Export marks casts as views, but they do."""
    aliases = getattr(node.target, "is_view", False) and op_name(node) != "to"
    return aliases or node.op != "call_function" or op_name(node) in ("getitem", "sym_size")


def tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def token_axis(tensor: Tensor) -> int | None:
    return next((axis for axis, size in enumerate(tensor.shape) if is_symbolic(size)), None)


def is_symbolic(size: object) -> TypeGuard[torch.SymInt]:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def static_shape(tensor: Tensor) -> list[int]:
    """The shape with -1 for the token axis: an argument for `reshape`, and cheap to compare."""
    return [-1 if is_symbolic(size) else int(size) for size in tensor.shape]


def alike(a: Node, b: Node) -> bool:
    """Whether two nodes are tensors of one shape and dtype."""
    x, y = value(a), value(b)
    both_tensors = isinstance(x, Tensor) and isinstance(y, Tensor)
    return both_tensors and x.dtype == y.dtype and static_shape(x) == static_shape(y)


@functools.cache
def defaults(target: Callable[..., Any]) -> dict[str, Any]:
    """An op's parameters in order, each with its default or REQUIRED."""
    if isinstance(target, OpOverload):
        schema = target._schema.arguments
        return {a.name: a.default_value if a.has_default_value() else REQUIRED for a in schema}
    return {name: p.default for name, p in inspect.signature(target).parameters.items()}


def bind(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return defaults(target) | dict(zip(defaults(target), args, strict=False)) | kwargs


def arguments(node: Node) -> dict[str, Any]:
    """All of a call's arguments by name, however they were passed."""
    return bind(node.target, node.args, node.kwargs)


def fake_arguments(node: Node) -> dict[str, Any]:
    return map_arg(arguments(node), value)


class Origin(NamedTuple):
    """The model code that a node came from."""

    module: str
    source: str  # file:line

    def __str__(self) -> str:
        return f"{self.module} ({self.source})"


@functools.cache
def is_model_code(file: str) -> bool:
    return not any(Path(file).is_relative_to(place) for place in NOT_MODEL_CODE)


def origin(node: Node) -> Origin:
    modules = list(node.meta.get("nn_module_stack", {}).values())
    path = modules[-1][0].partition(".")[2] if modules else ""  # drop export's wrapper
    frames = [f for f in FRAME.findall(node.meta.get("stack_trace") or "") if is_model_code(f[0])]
    return Origin(path or "the model", ":".join(frames[-1]) if frames else "source unknown")
