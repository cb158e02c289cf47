from autodeploy.transforms import Job, Stage, register_pass
from autodeploy.transforms.gated_mlps import is_nvfp4_product, match_gated_activations


@register_pass(Stage.PATTERN_MATCHER)
def match_swiglu_pattern(job: Job) -> None:
    """Recognise the middle of a gated MLP, with SiLU or GELU, unless its gate is in NVFP4.

    silu(gate) * up  ->  gated_activation(gate, up, "silu")
    """
    match_gated_activations(job, lambda gate: not is_nvfp4_product(gate))
