from torch.fx import Node

from autodeploy.custom_ops import Norm, paged_attention, rms_norm
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.patterns import Anything, Call, Capture

Q = Call(rms_norm, Capture("q"), Anything("q_norm"))
K = Call(rms_norm, Capture("k"), Anything("k_norm"))


@register_pass(Stage.FUSION)
def fold_qk_norm(job: Job) -> None:
    """Normalise each head of Q and K inside the attention op, before any rotation.

    paged_attention(rms_norm(q, a), rms_norm(k, b))  ->  paged_attention(q, k, q_norm=a, k_norm=b)
    """
    job.rewrite(Call(paged_attention, Q, K, ..., q_norm=None, k_norm=None), fold)


def fold(edit: Editor, root: Node, q: Node, k: Node, q_norm: Norm, k_norm: Norm) -> Node:
    if value(q).dtype != q_norm.dtype or value(k).dtype != k_norm.dtype:
        raise Decline("the norm changes the dtype")
    return edit.amend(root, q=q, k=k, q_norm=q_norm, k_norm=k_norm)
