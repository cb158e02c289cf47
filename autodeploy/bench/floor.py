"""The memory-bandwidth floor: the weights that one token reads, over the speed of reading."""

import time

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from autodeploy.custom_ops import linear
from autodeploy.custom_ops.moe import choices_per_token
from autodeploy.custom_ops.registry import Target, fastest
from autodeploy.graph.nodes import arguments, fake_arguments, op_name, value
from autodeploy.runtime.transfer import on_device

COLUMNS, READS = 4096, 20
SECONDS = 1.5  # a GPU reads more slowly for a moment after it has freed a large cache


def bytes_per_token(module: GraphModule) -> int:
    """Every weight counts, except tables that a token looks up and experts that it passes over."""
    return sum(
        round(node.meta["recipe"].nbytes * max(_share_read(node, user) for user in node.users))
        for node in module.graph.find_nodes(op="get_attr")
    )


def _share_read(weight: Node, user: Node) -> float:
    if op_name(user) == "moe" and weight in tree_leaves(arguments(user)["experts"]):
        return choices_per_token(fake_arguments(user)) / value(weight).shape[0]
    return op_name(user) not in ("embedding", "lookup")


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second, for a matrix-vector product far larger than any cache."""
    size, dtype = (2 << 30, torch.bfloat16) if device.type == "cuda" else (1 << 30, torch.float32)
    with on_device(device):
        vector = torch.randn(1, COLUMNS, dtype=dtype, device=device)
        matrix = vector.repeat(size // vector.nbytes, 1)
        multiply = fastest(linear, Target.of(device), {"x": vector, "weight": matrix})
        timings: list[float] = []
        while len(timings) < 3 or sum(timings) < SECONDS:
            start = time.perf_counter()
            [multiply(vector, matrix) for _ in range(READS)][-1].cpu()  # type: ignore[union-attr]
            timings.append(time.perf_counter() - start)
    return READS * size / min(timings)
