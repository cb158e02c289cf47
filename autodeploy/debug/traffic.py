"""The bytes that each op of a step must read and write."""

from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves

from autodeploy.debug.ops import CACHES, STEP, choices_of, reference_of
from autodeploy.graph.nodes import bind, is_view, recipe, tensors


class Traffic(Interpreter):
    """An op touches its inputs and results once each, except for what it only picks from."""

    def __init__(self, module: GraphModule, tokens_per_block: int) -> None:
        super().__init__(module)
        self._tokens_per_block = tokens_per_block
        self.nbytes: dict[Node, float] = {}

    def run(self, *inputs: Any, **options: Any) -> Any:
        self._lengths, self._pages = inputs[STEP].host.lengths, set(map(id, inputs[CACHES]))
        self._states = set(map(id, tree_leaves(inputs[CACHES + 1 :])))
        return super().run(*inputs, **options)

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if not is_view(node):
            self.nbytes[node] = self._count(node, tensors(result))
        return result

    def _count(self, node: Node, results: list[Tensor]) -> float:
        inputs = tensors([self.env[source] for source in node.all_input_nodes])
        written = sum(x.nbytes for x in results if not any(x is given for given in inputs))
        activations = tensors([self.env[n] for n in node.all_input_nodes if not recipe(n)])
        if not written or not any(x.is_floating_point() for x in activations):
            return 2 * written  # it passes its input on, or looks rows up in a table
        args = (
            bind(node.target, *self.fetch_args_kwargs_from_env(node)) if reference_of(node) else {}
        )
        experts = set(map(id, tree_leaves(args.get("experts", ()))))
        hit = len(choices_of(args)[0].unique()) if experts else 0
        last = self._lengths - 1
        first = args["options"].first_visible(last) if hasattr(args.get("options"), "window") else 0

        def share(x: Tensor) -> float:
            if id(x) in self._pages:
                return (self._lengths - first).sum() / (len(x) * self._tokens_per_block)
            if id(x) in self._states:
                return 2 * len(self._lengths) / len(x)
            return hit / len(x) if id(x) in experts and x.ndim else 1

        return written + sum(x.numel() * x.element_size() * share(x) for x in inputs)
