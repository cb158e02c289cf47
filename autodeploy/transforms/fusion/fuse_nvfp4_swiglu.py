from autodeploy.transforms import Job, Stage, register_pass
from autodeploy.transforms.gated_mlps import fuse_gated_mlps, is_nvfp4_product


@register_pass(Stage.FUSION)
def fuse_nvfp4_swiglu(job: Job) -> None:
    """Run an NVFP4 MLP's gate, up projection and activation as one op.

    gated_activation(linear(x, gate), linear(x, up))  ->  linear(x, cat(gate, up), gated=True)

    Every row keeps its own block scales and its own global scale.
    """
    fuse_gated_mlps(job, is_nvfp4_product)
