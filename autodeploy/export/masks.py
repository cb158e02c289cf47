"""Learning what a mask means by computing a few of its rows."""

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from autodeploy.checkpoint.recipes import Constant
from autodeploy.custom_ops import AttentionOptions
from autodeploy.export.hooks import PROBE_ROWS, probe_rows
from autodeploy.export.refusal import refuse
from autodeploy.graph.nodes import arguments, calls, op_name, recipe, static_shape, value
from autodeploy.graph.tidy import ancestors, extract

BLANKS = {"zeros_like": 0, "ones_like": 1}  # they read only their input's shape


class Probe:
    """Computes parts of the graph that depend only on positions, for one sequence of `length`."""

    def __init__(self, site: Node, length: int, exact: torch.dtype | None = None) -> None:
        """`site` is blamed for a failure. Casts to the dtype `exact` go to float32 instead."""
        self.site, self._exact, self.positions = site, exact, torch.arange(length)
        edge = torch.arange(PROBE_ROWS // 4)
        spread = torch.linspace(0, length - 1, PROBE_ROWS // 2).long()
        self.rows = torch.cat((edge, spread, length - 1 - edge.flip(0))).clamp(0, length - 1)

    def compute(self, result: Node) -> Tensor:
        inputs = {result.graph.find_nodes(op="placeholder")[1]: self.positions[None]}
        nodes = ancestors(result, stop=lambda node: op_name(node) in BLANKS)
        for node in nodes:
            if calls(node, probe_rows):
                inputs[node] = self.rows
            elif op_name(node) in BLANKS:
                shape = [len(self.positions) if n < 0 else n for n in static_shape(value(node))]
                blank = torch.tensor(BLANKS[op_name(node)], dtype=value(node).dtype)
                inputs[node] = blank.expand(shape)
            elif not (
                node.op == "call_function" or node in inputs or isinstance(recipe(node), Constant)
            ):
                raise refuse(self.site, "the attention mask depends on the tokens or on weights")
        program = extract(nodes, list(inputs), result)
        for node in program.graph.nodes if self._exact else ():
            node.args, node.kwargs = map_aggregate(
                (node.args, node.kwargs), lambda x: torch.float32 if x is self._exact else x
            )
        return torch.fx.Interpreter(program).run(*inputs.values())

    def allowed(self, marker: Node) -> Tensor:
        """The probed rows of the mask that `marker` stands for."""
        return self.compute(arguments(marker)["allowed"]).expand(PROBE_ROWS, len(self.positions))

    def gives(self, mask: Tensor, window: int | None, chunk: int | None) -> bool:
        expected = AttentionOptions(1.0, window, chunk).visible(self.rows, self.positions)
        return bool((mask == expected).all())

    def classify(self, mask: Tensor, chunk: int | None = None) -> tuple[int | None, int | None]:
        """The (window, chunk) that gives these probed rows."""
        window = int(mask.reshape(-1, mask.shape[-1])[-1].sum())
        for candidate in ((None, None), (window, None), (None, chunk)):
            if window and self.gives(mask, *candidate):
                return candidate
        raise refuse(self.site, "the attention mask is not causal, a sliding window, or chunked")
