"""The activations that kernels can apply, as a pattern shared by several passes."""

import torch
from torch.fx import Node

from autodeploy.graph.nodes import arguments, calls
from autodeploy.transforms.patterns import Call, OneOf, Pattern

aten = torch.ops.aten


def activated(x: Pattern) -> Pattern:
    """An activation of `x`, captured as `activated`."""
    return OneOf(
        Call(aten.silu.default, x, name="activated"),
        Call(aten.gelu.default, x, ..., name="activated"),
        Call(aten.square.default, Call(aten.relu.default, x), name="activated"),
    )


def activation_name(node: Node) -> str:
    """The key of `ACTIVATIONS` for a node that `activated` captured."""
    if calls(node, aten.silu.default):
        return "silu"
    if calls(node, aten.square.default):
        return "relu2"
    return "gelu_tanh" if arguments(node)["approximate"] == "tanh" else "gelu"
