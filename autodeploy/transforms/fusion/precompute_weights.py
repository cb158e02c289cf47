import torch
from torch.fx import Node

from autodeploy.graph.nodes import is_view, recipe, token_axis, value
from autodeploy.graph.tidy import ancestors
from autodeploy.transforms import Job, Stage, register_pass
from autodeploy.transforms.weights import computed_recipe

MAX_VALUES = 4 << 20  # a larger weight may be tied, and would then be held twice


@register_pass(Stage.FUSION)
def precompute_weights(job: Job) -> None:
    """Compute what depends only on small weights once, while loading.

    -exp(A_log)  ->  a weight
    """
    known: dict[Node, None] = {}  # an ordered set
    for node in job.module.graph.nodes:
        computed = node.op == "call_function" and all(n in known for n in node.all_input_nodes)
        if (computed or recipe(node)) and _is_small(node):
            known[node] = None

    for node in [node for node in known if any(user not in known for user in node.users)]:
        if not all(map(is_view, ancestors(node))) and (folded := computed_recipe(node)):
            weight = job.edit.weight(folded)
            node.replace_all_uses_with(weight, delete_user_cb=lambda user: user not in known)
            job.report.matches += 1


def _is_small(node: Node) -> bool:
    result = value(node)
    static = isinstance(result, torch.Tensor) and token_axis(result) is None
    return static and result.numel() <= MAX_VALUES
