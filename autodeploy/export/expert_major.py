"""Giving experts an axis of their own where a model stacks a copy of the tokens for each.

    x.repeat(E, 1).view(E, T, -1)  ->  x.expand(E, T, -1)

Elsewhere an axis of E * T entries has each token's E together, which the packing check relies on.
"""

import torch
from torch.fx import GraphModule, Node

from autodeploy.export.packing import RESHAPES
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import arguments, is_pointwise, op_name, static_shape, value


def unfold_expert_major(module: GraphModule) -> None:
    edit = Editor(module)
    for node in list(module.graph.nodes):
        if op_name(node) in RESHAPES and not node._erased and value(node).ndim == 3:
            (experts, tokens, width), flat = static_shape(value(node)), node.all_input_nodes[0]
            if experts > 1 and static_shape(value(flat)) == [tokens, width] and tokens == -1:
                unfolded = _unfolded(edit.at(node), flat, experts)
                if unfolded is not None:
                    edit.replace(node, unfolded)


def _unfolded(edit: Editor, flat: Node, experts: int) -> Node | None:
    """`flat` [experts * tokens, width] as [experts, tokens, width], computed in that shape."""
    shape = static_shape(value(flat))
    if len(shape) != 2 or shape[0] != -1 or not flat.all_input_nodes:
        return None
    source, wanted = flat.all_input_nodes[0], [experts, *shape]
    if op_name(flat) in RESHAPES and static_shape(value(source))[:2] == wanted[:2]:
        return edit.reshape(source, wanted)
    if op_name(flat) == "repeat" and arguments(flat)["repeats"] == [experts, 1]:
        return edit.call(torch.ops.aten.expand.default, edit.reshape(source, [1, *shape]), wanted)
    if is_pointwise(flat):
        parts = {part: _unfolded(edit, part, experts) for part in flat.all_input_nodes}
        return edit.repeat(flat, parts.get) if all(parts.values()) else None
    return None
