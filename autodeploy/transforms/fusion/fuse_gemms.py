from collections import defaultdict

import torch
from torch.fx import Node

from autodeploy.custom_ops import linear
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import arguments, value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.stacking import merged, stack_weights


@register_pass(Stage.FUSION)
def fuse_gemms(job: Job) -> None:
    """Merge linear layers that read the same input, such as Q, K and V.

    linear(x, a), linear(x, b)  ->  y = linear(x, cat(a, b)); y[..., :n], y[..., n:]

    Only weights of one format merge, and each keeps its own scales.
    """
    siblings = defaultdict(list)
    for node in job.calls_of(linear):
        if node.kwargs.keys() <= {"bias"}:
            siblings[node.args[0]].append(node)
    for nodes in siblings.values():
        for members in _by_format(job, nodes):
            if len(members) > 1:
                with job.site(members[0]) as edit:
                    _merge(edit, members)


def _by_format(job: Job, nodes: list[Node]) -> list[list[Node]]:
    """Groups whose weights can merge. A layer that joins no earlier group is reported."""
    groups = [nodes[:1]]
    for node in nodes[1:]:
        for group in groups:
            try:
                merged(*(arguments(n)["weight"].meta["recipe"] for n in (group[0], node)))
            except Decline as decline:
                reason = str(decline)
            else:
                group.append(node)
                break
        else:
            job.decline(node, reason)
            groups.append([node])
    return groups


def _merge(edit: Editor, members: list[Node]) -> None:
    fused, start = edit.call(linear, members[0].args[0], *stack_weights(edit, members)), 0
    for member in members:
        end = start + value(member).shape[-1]
        part = edit.at(member).call(torch.ops.aten.slice.Tensor, fused, -1, start, end, 1)
        edit.replace(member, part)
        start = end
