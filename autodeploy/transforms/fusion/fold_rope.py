from torch.fx import Node

from autodeploy.custom_ops import Rotation, paged_attention, rope
from autodeploy.graph.editor import Editor
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.patterns import Anything, Call, Capture

Q = Call(rope, Capture("q"), Anything("q_rotation"))
K = Call(rope, Capture("k"), Anything("k_rotation"))


@register_pass(Stage.FUSION)
def fold_rope(job: Job) -> None:
    """Rotate Q and K inside the attention op, on their way to the cache.

    paged_attention(rope(q, r), rope(k, r), ...)  ->  paged_attention(q, k, ..., rotation=r)
    """
    job.rewrite(Call(paged_attention, Q, K, ..., q_norm=None, k_norm=None, rotation=None), fold)


def fold(
    edit: Editor, root: Node, q: Node, k: Node, q_rotation: Rotation, k_rotation: Rotation
) -> Node:
    if q_rotation != k_rotation:
        raise Decline("queries and keys are rotated differently")
    return edit.amend(root, q=q, k=k, rotation=q_rotation)
