from autodeploy.custom_ops import recurrence
from autodeploy.custom_ops.recurrence import recurrence_state
from autodeploy.transforms import Job, Stage, register_pass
from autodeploy.transforms.cache_init.caches import add_states


@register_pass(Stage.CACHE_INIT, required=True)
def insert_cached_ssm_attention(job: Job) -> None:
    """Keep the matrices of a state-space layer or a delta rule in each request's state slot.

    recurrence(q, k, v, ...)  ->  recurrence(q, k, v, ..., state=states[i], step=step)
    """
    add_states(job, recurrence, recurrence_state)
