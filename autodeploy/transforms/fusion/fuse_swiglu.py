from autodeploy.transforms import Job, Stage, register_pass
from autodeploy.transforms.gated_mlps import fuse_gated_mlps, is_nvfp4_product


@register_pass(Stage.FUSION)
def fuse_swiglu(job: Job) -> None:
    """Run a gated MLP's gate, up projection and activation as one op, unless it is in NVFP4.

    gated_activation(linear(x, gate), linear(x, up))  ->  linear(x, cat(gate, up), gated=True)
    """
    fuse_gated_mlps(job, lambda gate: not is_nvfp4_product(gate))
