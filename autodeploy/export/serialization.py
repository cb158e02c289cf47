"""A canonical graph as plain data, and back.

Only the calls are kept. Their shapes are inferred again, which is quick since layers repeat.
"""

import json
import operator
from typing import Any

import torch
from torch import nn
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node

from autodeploy import custom_ops
from autodeploy.checkpoint.recipes import Constant, Stored
from autodeploy.export.trace import INPUTS, fake_inputs
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import defaults, recipe

ARITHMETIC = ("getitem", "add", "sub", "mul", "floordiv", "mod", "neg")
ENUMERATIONS = (torch.dtype, torch.layout, torch.memory_format)

# Beside aten's ops, all that the data can name.
NAMED: dict[str, Any] = {
    **{name: getattr(custom_ops, name) for name in custom_ops.__all__},
    **{name: getattr(operator, name) for name in ARITHMETIC},
    **{str(x): x for x in vars(torch).values() if issubclass(type(x), ENUMERATIONS)},
    "cpu": torch.device("cpu"),
}
NAMES = {thing: name for name, thing in NAMED.items()}
RECORDS = {name: x for name, x in NAMED.items() if hasattr(x, "_fields")} | {
    "tuple": lambda *items: items,
    "Stored": Stored,
    "Constant": Constant,
}


def serialize(module: GraphModule) -> list[bytes]:
    """The graph as JSON, then its constants' data. What has no name raises."""
    parts: list[bytes] = []

    def encode(x: Any) -> Any:
        match x:
            case None | bool() | int() | float() | str():
                return x
            case list():
                return list(map(encode, x))
            case tuple() if type(x) is tuple or type(x) in NAMES:
                return {type(x).__name__: list(map(encode, x))}
            case Stored() | Constant():
                return {type(x).__name__: list(map(encode, vars(x).values()))}
            case bytes():
                parts.append(x)
                return {"part": len(parts)}
            case Node():
                return {"node": x.name}
            case OpOverload(namespace="aten"):
                return {"aten": x.__name__}
        return {"named": NAMES[x]}

    rows = []
    *nodes, output = module.graph.nodes
    for node in nodes[len(INPUTS) :]:
        kwargs = {key: encode(given) for key, given in node.kwargs.items()}
        notes = {key: note for key, note in node.meta.items() if isinstance(note, str | bool)}
        modules = {"nn_module_stack": node.meta.get("nn_module_stack", {})}
        call = [encode(node.target), encode(node.args), kwargs, encode(recipe(node))]
        rows.append([node.name, *call, notes | modules])
    return [json.dumps([rows, encode(output.args)]).encode(), *parts]


def deserialize(parts: list[bytes], max_seq_len: int) -> GraphModule:
    graph, nodes = Graph(), {}
    for name, example in zip(INPUTS, fake_inputs(max_seq_len), strict=True):
        nodes[name] = graph.placeholder(name)
        nodes[name].meta["val"] = example
    output = graph.output(None)
    edit = Editor(module := GraphModule(nn.Module(), graph))

    def decode(x: Any) -> Any:
        match x:
            case list():
                return list(map(decode, x))
            case {"part": index}:
                return parts[index]
            case {"node": name}:
                return nodes[name]
            case {"aten": name}:
                return _aten(*name.split("."))
            case {"named": name}:
                return NAMED[name]
            case dict():
                ((kind, fields),) = x.items()
                return RECORDS[kind](*decode(fields))
        return x

    rows, result = json.loads(parts[0])
    for name, target, args, kwargs, weight, notes in rows:
        if not all(map(str.isidentifier, [*kwargs, target] if weight else kwargs)):
            raise ValueError(f"{name} has a name that FX would paste into its code")
        call = decode(target), decode(args), {key: decode(x) for key, x in kwargs.items()}
        with graph.inserting_before(output):
            node = graph.create_node("get_attr" if weight else "call_function", *call, name)
        node.meta |= notes
        if weight:
            edit.attach(node, decode(weight))
        else:
            node.meta["val"] = edit.infer(*call)
        nodes[name] = node
    output.args = decode(result)
    return module


def _aten(packet: str, overload: str) -> OpOverload:
    op = getattr(getattr(torch.ops.aten, packet), overload)
    if not isinstance(op, OpOverload) or "filename" in defaults(op):
        raise ValueError(f"no graph calls {packet}.{overload}")
    return op
