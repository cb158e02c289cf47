from autodeploy.transforms import Job, Stage, register_pass
from autodeploy.transforms.gated_mlps import is_nvfp4_product, match_gated_activations


@register_pass(Stage.PATTERN_MATCHER)
def match_nvfp4_swiglu_pattern(job: Job) -> None:
    """Recognise the middle of a gated MLP whose gate has NVFP4 weights.

    silu(linear(x, nvfp4)) * up  ->  gated_activation(linear(x, nvfp4), up, "silu")
    """
    match_gated_activations(job, is_nvfp4_product)
