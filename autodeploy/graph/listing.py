"""Graphs as text for people: one line a node, with its type and where it came from."""

import os
from typing import Any

import torch
from torch.fx import GraphModule, Node

from autodeploy.graph.nodes import op_name, origin, recipe, static_shape, value

SHORT = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


def listing(module: GraphModule) -> list[str]:
    return [line(node) for node in module.graph.nodes]


def line(node: Node) -> str:
    if node.op == "output":
        return f"return {_argument(node.args[0])}"
    declared = f"{node.name}: {type_of(node)}"
    if node.op == "placeholder":
        return f"{declared} = input"
    if weight := recipe(node):
        return f"{declared} = weight {type(weight).__name__}({weight.name})"
    place = origin(node)
    return f"{declared} = {call_of(node)}  # {place.module}, {os.path.basename(place.source)}"


def call_of(node: Node) -> str:
    """Such as `linear[triton](x, weight, pdl=True)`."""
    keywords = (f"{name}={_argument(given)}" for name, given in node.kwargs.items())
    bound = f"[{node.meta['implementation'].name}]" if "implementation" in node.meta else ""
    return f"{op_name(node)}{bound}({', '.join([*map(_argument, node.args), *keywords])})"


def type_of(node: Node) -> str:
    """Such as `bf16[1, T, 4096]`, where T stands for any size that grows with the step."""
    return _type(value(node))


def _type(example: Any) -> str:
    if isinstance(example, torch.Tensor):
        dtype = str(example.dtype).removeprefix("torch.")
        for long, short in SHORT.items():
            dtype = dtype.replace(long, short)
        sizes = ("T" if size == -1 else str(size) for size in static_shape(example))
        return f"{dtype}[{', '.join(sizes)}]"
    if isinstance(example, tuple | list):
        return f"({', '.join(map(_type, example[:4]))}{', ...' if example[4:] else ''})"
    return "int" if isinstance(example, torch.SymInt | int) else "object"


def _argument(given: Any) -> str:
    if hasattr(given, "_fields"):  # a tuple of settings; those at their defaults say nothing
        usual = given._field_defaults
        fields = [(k, v) for k, v in given._asdict().items() if v is not usual.get(k)]
        return f"{type(given).__name__}({', '.join(f'{k}={_argument(v)}' for k, v in fields)})"
    if isinstance(given, tuple | list):
        return f"[{', '.join(map(_argument, given))}]"
    return repr(given)
