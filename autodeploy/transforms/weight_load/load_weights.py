import torch
from torch.fx.node import map_aggregate

from autodeploy.progress import progress
from autodeploy.transforms import Job, Stage, register_pass


@register_pass(Stage.WEIGHT_LOAD, required=True)
def load_weights(job: Job) -> None:
    """Materialise every recipe on the device, one at a time, and move the graph there."""
    graph, device = job.module.graph, job.target.device
    recipes = {node.target: node.meta["recipe"] for node in graph.find_nodes(op="get_attr")}
    with progress("Loading weights", sum(r.nbytes for r in recipes.values())) as advance:
        for name, recipe in recipes.items():
            setattr(job.module, name, recipe.materialize(job.exported.tensors, device))
            advance(recipe.nbytes)
    job.report.matches = len(recipes)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # or the pass's time would miss the copies
        peak = torch.cuda.max_memory_allocated(device)
        job.report.notes.append(f"the process has held at most {peak / 1e9:.2f} GB on the GPU")

    for node in graph.nodes:  # export wrote the CPU into ops that create tensors
        node.args, node.kwargs = map_aggregate(
            (node.args, node.kwargs), lambda x: device if isinstance(x, torch.device) else x
        )
