import torch
from torch.fx import Node

from autodeploy.custom_ops import Norm, Rotation, paged_mla_attention, rms_norm, rope
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.patterns import Anything, Call, Capture, OneOf, Pattern, Scalar, columns

aten = torch.ops.aten

Q, PLAIN, ROTATION = Capture("q"), Scalar("plain"), Anything("rotation")
TURNED_Q = Call(rope, columns(Q, PLAIN, Scalar("end")), ROTATION)
TURNED_KEY = Call(rope, Capture("key"), ROTATION)


def deinterleaved(x: Pattern) -> Pattern:
    width = Scalar("width")
    return Call(aten.cat.default, [columns(x, 0, width, 2), columns(x, 1, width, 2)], -1)


def with_rotary_parts(q: Pattern, key: Pattern) -> Pattern:
    whole_q = Call(aten.cat.default, [columns(Q, 0, PLAIN), q], -1)
    return Call(paged_mla_attention, whole_q, ..., key=key, rotation=None)


@register_pass(Stage.FUSION)
def fold_mla_prologue(job: Job) -> None:
    """Normalise the latent, and rotate the query and the key, on their way to the cache.

    paged_mla_attention(cat(q[..., :n], rope(q[..., n:])), rms_norm(latent), rope(key))
        ->  paged_mla_attention(q, latent, key, norm=..., rotation=...)

    Some models also reorder both rotary parts alike. That changes no product, and is dropped.
    """
    reordered = with_rotary_parts(deinterleaved(TURNED_Q), deinterleaved(TURNED_KEY))
    job.rewrite(OneOf(with_rotary_parts(TURNED_Q, TURNED_KEY), reordered), fold_rotation)
    normed = Call(rms_norm, Capture("latent"), Anything("norm"))
    job.rewrite(Call(paged_mla_attention, ..., latent=normed, norm=None), fold_norm)


def fold_rotation(
    edit: Editor, root: Node, q: Node, key: Node, plain: int, end: int, rotation: Rotation,
    width: int | None = None,
) -> Node:  # fmt: skip
    rotary = value(key).shape[-1]
    if (end, end - plain, width or rotary) != (value(q).shape[-1], rotary, rotary):
        raise Decline("the rotated part is not the end of each query head")
    return edit.amend(root, q=q, key=key, rotation=rotation)


def fold_norm(edit: Editor, root: Node, latent: Node, norm: Norm) -> Node:
    if value(latent).dtype != norm.dtype:
        raise Decline("the norm changes the dtype")
    return edit.amend(root, latent=latent, norm=norm)
