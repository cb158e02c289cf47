"""Finding the first node of a graph whose values a good graph does not have.

A pass renames, merges and splits nodes, so they are paired by value. A node's sketch is a weighted
sum of its rows, one for each token. The weights depend only on a token's id and position, so a
sketch is the same however the tokens were packed into steps, and wherever the token axis is.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from autodeploy.debug.reference import reference_logits
from autodeploy.debug.requests import Request
from autodeploy.graph.nodes import is_view, token_axis, value

Sketches = dict[Hashable, Tensor]
RELATED = 0.5  # unrelated tensors are further apart than this


def _weights(ids: Tensor, positions: Tensor) -> Tensor:
    return (ids.flatten().double() * 12.9898 + positions.flatten().double() * 78.233).sin()


def _add(sketches: Sketches, key: Hashable, tokens_first: Tensor, weights: Tensor) -> None:
    if tokens_first.is_floating_point() and tokens_first.numel() % len(weights) == 0:
        rows = tokens_first.reshape(len(weights), -1).double()
        # The root keeps the huge activations of a few tokens from hiding the others' errors.
        sketch = (weights / rows.norm(dim=1).sqrt().clamp(min=1e-30) @ rows).cpu()
        if sketches.get(key, sketch).shape == sketch.shape:
            sketches[key] = sketches.get(key, 0) + sketch


class Sketcher(Interpreter):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.sketches: Sketches = {}
        self.extra_traceback = False  # `node` says where an error came from
        self._rows = value(module.graph.find_nodes(op="placeholder")[2]).shape[0].node.expr

    def run(self, *inputs: Any, **options: Any) -> Any:
        ids, positions, rows = inputs[:3]
        self._by_token = _weights(ids, positions)
        self._by_row = self._by_token if rows is None else self._by_token[rows]
        return super().run(*inputs, **options)

    def run_node(self, node: Node) -> Any:
        self.node = node
        result = super().run_node(node)
        example = node.meta.get("val") if node.op == "call_function" else None
        if isinstance(example, Tensor) and (axis := token_axis(example)) is not None:
            if (given := getattr(result, "dtype", result)) != example.dtype:
                raise TypeError(f"the result is {given}, but the graph expects {example.dtype}")
            selected = example.shape[axis].node.expr.has(self._rows)  # type: ignore[attr-defined]
            weights = self._by_row if selected else self._by_token
            _add(self.sketches, node, result.movedim(axis, 0), weights)
        return result


def sketch_modules(model: PreTrainedModel, requests: Iterable[Request]) -> Sketches:
    """The sketches of what enters and leaves each of transformers' modules."""
    sketches: Sketches = {}
    weights: list[Tensor] = []

    def record(module: torch.nn.Module, inputs: Any, outputs: Any) -> None:
        for index, found in enumerate(tree_leaves((inputs, outputs))):
            if isinstance(found, Tensor) and len(weights[-1]) in found.shape:
                axis = found.shape.index(len(weights[-1]))
                _add(sketches, (module, index), found.movedim(axis, 0), weights[-1])

    for module in model.modules():
        module.register_forward_hook(record)
    for request in requests:
        ids = torch.tensor(request.ids, device=model.device)
        weights.append(_weights(ids, torch.arange(len(ids), device=model.device)))
        reference_logits(model, [request])
    return sketches


def first_divergence(
    nodes: Sequence[Node], found: Sketches, good: Sketches, noise: float
) -> tuple[Node, float | None]:
    """The node, and its relative error if `good` has something like it."""
    errors = _nearest(found, good)
    right = {node for node, error in errors.items() if error <= noise}
    # A result that the good graph never held, such as Q, K and V in one, is judged by its uses.
    cleared = set(right)
    for node in reversed(nodes):
        if not isinstance(node.meta.get("val"), torch.SymInt) and cleared & node.users.keys():
            cleared.add(node)
    from_ids = {nodes[0]}  # anything else, such as cos, may serve a later layer only
    for node in nodes:
        if not from_ids.isdisjoint(node.all_input_nodes):
            from_ids.add(node)
    suspects = (n for n in errors if n not in cleared and (n in from_ids or errors[n] < RELATED))
    node = min(suspects, default=nodes[-1].all_input_nodes[0])
    error = errors.get(node, RELATED)
    while is_view(node) and (source := node.all_input_nodes[0]).op == "call_function":
        if source in right:
            break
        node = source
    return node, error if error < RELATED else None


def _nearest(found: Sketches, good: Sketches) -> dict[Any, float]:
    by_width = defaultdict(list)
    for sketch in good.values():
        by_width[len(sketch)].append(sketch)
    stacked = {width: torch.stack(sketches) for width, sketches in by_width.items()}
    errors = dict.fromkeys(found, torch.inf)
    for node, sketch in found.items():
        if (others := stacked.get(len(sketch))) is not None:
            relative = (others - sketch).norm(dim=1) / others.norm(dim=1)
            errors[node] = relative.nan_to_num(torch.inf).min().item()
    return errors
