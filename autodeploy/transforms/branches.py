"""Finding a branch of the graph that can run beside another, and marking it with fork and join."""

from collections.abc import Iterable

import torch
from torch.fx import Node

from autodeploy.custom_ops import fork, join, linear
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import calls, is_view, token_axis, value
from autodeploy.transforms.matcher import Decline


def private_ancestors(consumer: Node, operands: Iterable[Node]) -> list[Node]:
    """The calls that exist only to give `consumer` these operands, in graph order."""
    branch: set[Node] = set()
    operands = set(operands)
    candidates = set(operands)
    while candidates:
        node = max(candidates)  # all of its users have been judged
        candidates.remove(node)
        is_private = all(u in branch or (u is consumer and node in operands) for u in node.users)
        if node.op == "call_function" and is_private:
            branch.add(node)
            candidates.update(node.all_input_nodes)
    return sorted(branch)


def mark_branch(edit: Editor, consumer: Node, branch: list[Node]) -> None:
    """Put a fork before `branch` and a join before `consumer`. No fusion crosses either."""
    products = [node for node in branch if calls(node, linear, torch.ops.aten.linear.default)]
    if not products:
        raise Decline("there is no separate branch with a linear layer")
    source = products[0].all_input_nodes[0]
    while source in branch:
        source = next(n for n in source.all_input_nodes if token_axis(value(n)) is not None)
    inside = {source}
    for node in branch:
        if not inside.isdisjoint(node.all_input_nodes):
            inside.add(node)
    inside.remove(source)

    forked = edit.at(min(inside)).call(fork, source)
    source.replace_all_uses_with(forked, delete_user_cb=inside.__contains__)
    for node in sorted(inside, reverse=True):  # final views cost nothing, and stay outside
        if is_view(node) and inside.isdisjoint(node.users):
            inside.remove(node)
    results = [node for node in sorted(inside) if not inside.issuperset(node.users)]
    joined = edit.at(consumer).call(join, results)
    for index, node in enumerate(results):
        item = edit.item(joined, index)
        node.replace_all_uses_with(item, lambda user: user not in inside and user is not joined)
