"""How many experts a step reads. With random weights that decides an MoE figure."""

import statistics
from typing import Any

from torch.fx import GraphModule, Interpreter, Node

from autodeploy.bench.workloads import Timer, Workload
from autodeploy.custom_ops.linear import prologue
from autodeploy.custom_ops.routing import route
from autodeploy.graph.nodes import bind, op_name
from autodeploy.llm import LLM


class _Counter(Interpreter):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.hits: dict[Node, int] = {}  # in the latest step

    def run_node(self, node: Node) -> Any:
        if op_name(node) == "moe":
            args = bind(node.target, *self.fetch_args_kwargs_from_env(node))
            ids = args["ids"]
            if args["router"] is not None:
                normed, _ = prologue(args["x"], args["addend"], args["norm"])
                ids, _ = route(normed.flatten(0, -2), args["router"]._replace(shared=0))
            self.hits[node] = len(ids.unique())
        return super().run_node(node)


def experts_hit(llm: LLM, timer: Timer, workload: Workload) -> float | None:
    """The mean over layers, in one untimed step like the workload's. None for a dense model."""
    if not any(op_name(node) == "moe" for node in llm.graph.graph.nodes):
        return None
    counter, (requests, prompt, new) = _Counter(llm.graph), workload.step
    with llm.engine.runner.interpreted_by(counter):
        timer.seconds([prompt] * requests, [new] * requests)
    return statistics.mean(counter.hits.values())
