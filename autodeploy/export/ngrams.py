"""Integer functions of each token and the few before it, such as the hashes of n-grams.

    f(cat(padding, ids))[:, -T:]  ->  f on a batch of T windows, each of the padding's length + 1

That is how such a model decodes from its own cache. Both forms are run on made-up ids.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from autodeploy.custom_ops import recent
from autodeploy.export.refusal import refuse
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import (
    arguments,
    calls,
    is_symbolic,
    op_name,
    recipe,
    static_shape,
    tensors,
    token_axis,
    value,
)
from autodeploy.graph.tidy import ancestors, extract

aten = torch.ops.aten

PROBE_TOKENS = 256


def canonicalize_ngrams(module: GraphModule) -> None:
    edit = Editor(module)
    joins = module.graph.find_nodes(op="call_function", target=aten.cat.default)
    for history in [node for node in joins if _pads_ids(node)]:
        padding, ids = history.all_input_nodes
        for end in _ends(history):
            try:
                _rewrite(edit.at(end), ids, padding, history, end)
            except (RuntimeError, IndexError) as error:  # an op that takes no batch of windows
                raise refuse(end, f"a function of n-grams cannot be batched: {error}") from error


def _pads_ids(join: Node) -> bool:
    (first, *others), dim = arguments(join).values()
    return (
        value(join).dtype == torch.int64
        and dim in (1, -1)
        and [static_shape(value(node)) for node in others] == [[1, -1]]
        and _is_tokens(others[0])
        and op_name(first) in ("full", "new_full")
        and token_axis(value(first)) is None
    )


def _is_tokens(node: Node) -> bool:
    """Whether its second axis has one entry for each token."""
    size = value(node).shape[1]
    return is_symbolic(size) and size.node.expr.is_Symbol


def _ends(history: Node) -> list[Node]:
    """The slices that drop the padding's entries again."""
    ends, seen, queue = [], {history}, [history]
    while queue:
        for user in queue.pop().users.keys() - seen:
            seen.add(user)
            if calls(user, aten.slice.Tensor) and isinstance(arguments(user)["start"], Node):
                ends += [user] if _is_tokens(user) else []
            elif not any(x.is_floating_point() for x in tensors(user.meta.get("val"))):
                queue.append(user)
    return sorted(ends)


def _rewrite(edit: Editor, ids: Node, padding: Node, history: Node, end: Node) -> None:
    fill, count = arguments(padding)["fill_value"], value(padding).shape[1] + 1
    positions = edit.graph.find_nodes(op="placeholder")[1]
    tokens, symbol = edit.call(aten.sym_size.int, positions, 1), value(ids).shape[1].node.expr
    shifted = edit.reshape(edit.call(aten.sub.Tensor, ids, fill), [1, -1, 1])  # it pads with 0
    windows = edit.reshape(edit.call(recent, shifted, count), [-1, count])
    copies: dict[Node, Any] = {history: edit.call(aten.add.Tensor, windows, fill)}

    def batched(node: Node) -> Node:
        shape = [tokens, *value(copies[node]).shape[1:]]
        return edit.call(aten.expand.default, copies[node], shape)

    for node in ancestors(end, stop=lambda node: node is history or is_symbolic(value(node))):
        if is_symbolic(value(node)):
            copies[node] = int(value(node).node.expr.subs(symbol, 1))
        elif recipe(node):
            copies[node] = node
        elif node.op != "call_function":
            raise refuse(end, "a function of n-grams also reads other tokens")
        elif node is not history:
            no_broadcast = op_name(node) in ("cat", "gather")
            copies[node] = edit.repeat(node, batched if no_broadcast else copies.__getitem__)
    result = edit.reshape(copies[end], static_shape(value(end)))
    if not torch.equal(_probe(end, ids, fill), _probe(result, ids, fill)):
        raise refuse(end, f"a function of the token ids looks back further than {count - 1} tokens")
    edit.replace(end, result)


def _probe(result: Node, ids: Node, fill: int) -> Tensor:
    """`result` for made-up ids, of which some equal the padding, and made-up weights."""
    nodes, generator = ancestors(result, stop=lambda node: node is ids), torch.Generator()
    draws = torch.randint(1, 8, (1, PROBE_TOKENS), generator=generator.manual_seed(0))
    inputs = {ids: draws - 1 + fill}
    inputs[result.graph.find_nodes(op="placeholder")[1]] = torch.arange(PROBE_TOKENS)[None]
    for node in sorted((node for node in nodes if recipe(node)), key=str):
        inputs[node] = torch.randint(100, 1000, value(node).shape, generator=generator)
    return extract(nodes, list(inputs), result)(*inputs.values())
