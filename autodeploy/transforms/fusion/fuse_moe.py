from torch.fx import Node

from autodeploy.custom_ops import moe
from autodeploy.graph.editor import Editor
from autodeploy.transforms import Job, Stage, register_pass
from autodeploy.transforms.patterns import Call, Capture
from autodeploy.transforms.routers import RouterRecogniser

CHOSEN_OUTSIDE = Call(moe, Capture("x"), ..., ids=Capture("ids"), weights=Capture("weights"))


@register_pass(Stage.FUSION)
def fuse_moe(job: Job) -> None:
    """Move a usual router into its MoE op: softmax or sigmoid, a correction, groups, scaling.

    ids, weights = top_k(...linear(x)...); moe(x, experts, ids, weights)
        ->  moe(x, experts, router=Router(...))

    Any other router stays in the graph, and feeds the same expert kernels.
    """
    recognise = RouterRecogniser()

    def fuse(edit: Editor, root: Node, x: Node, ids: Node, weights: Node) -> Node:
        return edit.amend(root, ids=None, weights=None, router=recognise(x, ids, weights))

    job.rewrite(CHOSEN_OUTSIDE, fuse)
