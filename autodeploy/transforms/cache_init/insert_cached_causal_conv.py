from autodeploy.custom_ops import causal_conv, recent
from autodeploy.custom_ops.causal_conv import conv_state
from autodeploy.custom_ops.recent import recent_state
from autodeploy.transforms import Job, Stage, register_pass
from autodeploy.transforms.cache_init.caches import add_states


@register_pass(Stage.CACHE_INIT, required=True)
def insert_cached_causal_conv(job: Job) -> None:
    """Keep each request's latest inputs to a convolution, or to `recent`, in its state slot.

    causal_conv(x, weight)  ->  causal_conv(x, weight, state=states[i], step=step)
    """
    add_states(job, causal_conv, conv_state)
    add_states(job, recent, recent_state)
