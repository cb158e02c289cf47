from autodeploy.custom_ops import select_rows
from autodeploy.graph.nodes import is_view
from autodeploy.transforms import Job, Stage, register_pass


@register_pass(Stage.FUSION)
def enable_dependent_launch(job: Job) -> None:
    """Let each of our kernels start, and load its weights, while the one before it finishes.

    a = kernel(x); b = kernel(a)  ->  a = kernel(x); b = kernel(a, pdl=True)

    The first kernel after a foreign one waits for it in the ordinary way.
    """
    if (job.target.capability or (0, 0)) < (9, 0):
        job.report.notes.append("dependent launch needs compute capability 9.0 or later")
        return
    follows_ours = False
    for node in job.module.graph.nodes:
        if is_view(node) or node.target is select_rows:  # which launches nothing in a decode step
            continue
        ours = "implementation" in node.meta and node.meta["implementation"].chains
        if ours and follows_ours:
            node.update_kwarg("pdl", True)
            job.report.matches += 1
        follows_ours = ours
