from autodeploy.custom_ops import is_long
from autodeploy.custom_ops.is_long import LongAfter
from autodeploy.export.refusal import refuse
from autodeploy.graph.nodes import arguments
from autodeploy.transforms import Job, Stage, register_pass
from autodeploy.transforms.cache_init.caches import stateful_input


@register_pass(Stage.CACHE_INIT, required=True)
def insert_request_lengths(job: Job) -> None:
    """Let `longrope` and `dynamic` RoPE choose their frequencies by each request's own length.

    is_long(positions, threshold)  ->  is_long(positions, threshold, step)

    The threshold is left in `meta["long_after"]`, for the runner and the scheduler.
    """
    for node in job.calls_of(is_long):
        change = LongAfter(arguments(node)["threshold"], arguments(node)["dynamic"])
        if job.module.meta.setdefault("long_after", change) != change:
            raise refuse(node, "RoPE changes its frequencies at several different lengths")
        with job.site(node) as edit:
            edit.replace(node, edit.amend(node, step=stateful_input(job, "step")))
