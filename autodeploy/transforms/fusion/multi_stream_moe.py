import torch
from torch.fx import Node

from autodeploy.custom_ops import moe
from autodeploy.custom_ops.collectives import all_reduce
from autodeploy.graph.nodes import calls, is_pointwise, is_view
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.branches import mark_branch, private_ancestors

PASSED_THROUGH = (torch.ops.aten.to.dtype, all_reduce)


@register_pass(Stage.FUSION)
def multi_stream_moe(job: Job) -> None:
    """Run shared experts beside the routed ones.

    moe(x) + mlp(x)  ->  moe(x) + join(mlp(fork(x)))
    """
    for routed in job.calls_of(moe):
        with job.site(routed) as edit:
            mark_branch(edit, *_shared_experts(routed))


def _shared_experts(node: Node) -> tuple[Node, list[Node]]:
    """The first add after the routed experts whose other term has linear layers of its own."""
    while len(node.users) == 1:
        (user,) = node.users
        if calls(user, torch.ops.aten.add.Tensor):
            branch = private_ancestors(user, set(user.all_input_nodes) - {node})
            if exchanges := [n for n in branch if calls(n, all_reduce)]:  # kept on the main stream
                return exchanges[0], private_ancestors(exchanges[0], exchanges[0].all_input_nodes)
            if any(not is_view(n) and not is_pointwise(n) for n in branch):
                return user, branch
        elif not (is_view(user) or is_pointwise(user) or calls(user, *PASSED_THROUGH)):
            break
        node = user
    raise Decline("no shared expert is added to the routed experts")
