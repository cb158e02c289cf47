from collections import defaultdict

import torch
from torch.fx import Node

from autodeploy.checkpoint.recipes import Concatenated, Zeros
from autodeploy.custom_ops import linear
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import arguments, recipe, value
from autodeploy.transforms import Decline, Job, Stage, register_pass


@register_pass(Stage.FUSION)
def fuse_gemms(job: Job) -> None:
    """Merge linear layers that read the same input, such as Q, K and V.

    linear(x, a), linear(x, b)  ->  y = linear(x, cat(a, b)); y[..., :n], y[..., n:]
    """
    siblings = defaultdict(list)
    for node in job.calls_of(linear):
        if node.kwargs.keys() <= {"bias"}:
            siblings[node.args[0]].append(node)
    for members in (members for members in siblings.values() if len(members) > 1):
        with job.site(members[0]) as edit:
            _merge(edit, members)


def _merge(edit: Editor, members: list[Node]) -> None:
    fused, start = edit.call(linear, members[0].args[0], *stack_weights(edit, members)), 0
    for member in members:
        end = start + value(member).shape[-1]
        part = edit.at(member).call(torch.ops.aten.slice.Tensor, fused, -1, start, end, 1)
        edit.replace(member, part)
        start = end


def stack_weights(edit: Editor, members: list[Node]) -> tuple[Node, Node | None]:
    """The weight and bias of one linear layer whose outputs are those of `members`, in order."""
    weights, biases = [], []
    for member in members:
        args = arguments(member)
        if len(args["weight"].users) > 1:
            raise Decline("a weight is also used elsewhere, so it would be held twice")
        weights.append(weight := args["weight"].meta["recipe"])
        biases.append(recipe(args["bias"]) or Zeros("zeros", weight.shape[:1], weight.dtype))
    unbiased = all(isinstance(bias, Zeros) for bias in biases)
    bias = None if unbiased else edit.weight(Concatenated.of(*biases))
    return edit.weight(Concatenated.of(*weights)), bias
