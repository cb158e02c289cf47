"""The memory-bandwidth floor: the weights that one token reads, over the speed of reading."""

import time

import torch
from torch.fx import GraphModule

from autodeploy.custom_ops import linear
from autodeploy.custom_ops.registry import Target, fastest
from autodeploy.graph.nodes import op_name
from autodeploy.runtime.transfer import on_device

COLUMNS = 4096


def bytes_per_token(module: GraphModule) -> int:
    """Every weight counts, except tables of which a token looks up one row."""
    return sum(
        node.meta["recipe"].nbytes
        for node in module.graph.find_nodes(op="get_attr")
        if any(op_name(user) != "embedding" for user in node.users)
    )


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second, for a matrix-vector product far larger than any cache."""
    size, dtype = (2 << 30, torch.bfloat16) if device.type == "cuda" else (1 << 30, torch.float32)
    with on_device(device):
        vector = torch.randn(1, COLUMNS, dtype=dtype, device=device)
        matrix = vector.repeat(size // vector.nbytes, 1)
        multiply = fastest(linear, Target.of(device), {"x": vector})
        timings = []
        for _ in range(3):
            start = time.perf_counter()
            [multiply(vector, matrix) for _ in range(20)][-1].cpu()  # type: ignore[union-attr]
            timings.append((time.perf_counter() - start) / 20)
    return size / min(timings)
