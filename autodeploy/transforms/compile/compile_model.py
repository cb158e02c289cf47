import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from autodeploy.custom_ops.registry import OPS
from autodeploy.graph.nodes import calls, is_view, op_name, value
from autodeploy.graph.tidy import extract
from autodeploy.transforms import Job, Stage, register_pass


@register_pass(Stage.COMPILE, required=True)
def compile_model(job: Job) -> None:
    """Apply `compile_backend`.

    torch-simple     the graph's Python code as it is
    torch-cudagraph  the same, and the engine captures small steps in CUDA graphs
    torch-compile    each run of aten ops that no pass claimed goes to Inductor
    torch-opt        both
    """
    backend = job.config.compile_backend
    wants_graphs = backend in ("torch-cudagraph", "torch-opt")
    syncing = [n for n in job.module.graph.nodes if n.target in OPS and OPS[n.target].syncs]
    job.module.meta["cuda_graphs"] = wants_graphs and job.target.device.type == "cuda"
    if syncing and job.module.meta["cuda_graphs"]:
        job.module.meta["cuda_graphs"] = False
        job.decline(syncing[0], f"no CUDA graphs: `{op_name(syncing[0])}` waits for the host")
    if backend not in ("torch-compile", "torch-opt"):
        return
    compiled: dict[str, Callable[..., Any]] = {}  # layers repeat, so most regions do too
    runs = [list(run) for aten, run in itertools.groupby(job.module.graph.nodes, _is_aten) if aten]
    for run in runs:
        if sum(not is_view(node) for node in run) > 1:
            _outline(job.module, run, compiled)
            job.report.matches += 1


def _is_aten(node: Node) -> bool:
    if calls(node, operator.getitem):
        return _is_aten(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload)


def _outline(module: GraphModule, run: list[Node], compiled: dict[str, Callable[..., Any]]) -> None:
    inside = set(run)
    sources = (source for node in run for source in node.all_input_nodes)
    inputs = list(dict.fromkeys(source for source in sources if source not in inside))
    outputs = [node for node in run if not inside.issuperset(node.users)]
    region = extract(run, inputs, outputs)
    if region.code not in compiled:
        compiled[region.code] = _with_inductor(region)
    with module.graph.inserting_before(run[0]):
        call = module.graph.call_function(compiled[region.code], tuple(inputs))
        call.meta["val"] = [value(node) for node in outputs]
        for index, node in enumerate(outputs):
            item = module.graph.call_function(operator.getitem, (call, index))
            item.meta = node.meta
            node.replace_all_uses_with(item)


def _with_inductor(region: GraphModule) -> Callable[..., Any]:
    forward = torch.compile(region.forward)

    def inductor_region(*inputs: Any) -> Any:  # FX needs a name for the call
        return forward(*inputs)

    return inductor_region
