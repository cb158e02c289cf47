import torch
from torch.fx import Node

from autodeploy.custom_ops import Norm, add_rms_norm, rms_norm
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import static_shape, value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.patterns import Anything, Call, Capture, maybe_cast

TOTAL = Call(torch.ops.aten.add.Tensor, Capture("x"), Capture("addend"), name="total", shared=True)


@register_pass(Stage.FUSION)
def fuse_add_rms_norm(job: Job) -> None:
    """Merge a residual add with the norm that reads it. The sum stays available to others.

    total = x + addend; y = rms_norm(total)  ->  y, total = add_rms_norm(x, addend)
    """
    job.rewrite(Call(rms_norm, maybe_cast(TOTAL, Anything("cast")), Anything("norm")), fuse)


def fuse(
    edit: Editor, total: Node, x: Node, addend: Node, norm: Norm, cast: torch.dtype | None = None
) -> Node:
    if not all(isinstance(value(term), torch.Tensor) for term in (x, addend)) or (
        static_shape(value(x)) != static_shape(value(addend))
    ):
        raise Decline("the add broadcasts")
    fused = edit.call(add_rms_norm, x, addend, norm, None if cast == torch.float32 else cast)
    normed = edit.item(fused, 0)
    total.replace_all_uses_with(edit.item(fused, 1))  # the pass manager restores the order
    return normed
