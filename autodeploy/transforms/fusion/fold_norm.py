import operator

from torch.fx import Node

from autodeploy.custom_ops import Norm, add_rms_norm, linear, moe, rms_norm
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import arguments, value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.patterns import Anything, Call, Capture

X, NORM = Capture("x"), Anything("norm")
ADD_NORM = Call(add_rms_norm, X, Capture("addend"), NORM, name="add_norm", shared=True)


@register_pass(Stage.FUSION)
def fold_norm(job: Job) -> None:
    """Make a norm the prologue of the one linear layer or MoE that reads it.

    linear(rms_norm(x))                           ->  linear(x, norm=...)
    y, total = add_rms_norm(x, addend); linear(y)  ->  _, total = linear(x, addend=addend, norm=...)
    """
    normed_sum = Call(operator.getitem, ADD_NORM, 0)
    for op in (linear, moe):
        job.rewrite(Call(op, Call(rms_norm, X, NORM), ..., norm=None), fold)
        # A residual might depend on the sum, which the fused op itself would produce.
        job.rewrite(Call(op, normed_sum, ..., norm=None, residual=None), fold_with_add)


def fold(edit: Editor, root: Node, x: Node, norm: Norm, addend: Node | None = None) -> Node:
    if any(value(term).dtype != norm.dtype for term in (x, addend or x)):
        raise Decline("the norm changes the dtype")
    return edit.amend(root, x=x, addend=addend, norm=norm)


def fold_with_add(
    edit: Editor, root: Node, add_norm: Node, x: Node, addend: Node, norm: Norm
) -> Node:
    fused = fold(edit, root, x, norm, addend)
    for item in list(add_norm.users):
        if arguments(item)["b"] == 1:
            edit.replace(item, edit.item(fused, 1))  # the pass manager restores the order
    return edit.item(fused, 0)
