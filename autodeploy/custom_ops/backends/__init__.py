"""The attention backends, and what each supports.

A backend is a module with two members: `paged_attention`, its implementation of the op, and
`Planner`, a subclass of `planner.BasePlanner` that prepares each step for it.
"""

import shutil
from pathlib import Path

from autodeploy.custom_ops.registry import (
    HALF_DTYPES,
    TRITON_CAPABILITIES,
    Arguments,
    Implementation,
    Support,
    triton_implementation,
)


def _check_triton(args: Arguments) -> str | None:
    _, _, heads, head_dim = args["q"].shape
    if head_dim > 256:
        return f"it takes head sizes up to 256, not {head_dim}"
    if (group := heads // args["k"].shape[2]) > 64:
        return f"it takes up to 64 query heads for each KV head, not {group}"
    return None


def _check_flashinfer(args: Arguments) -> str | None:
    from torch.utils.cpp_extension import CUDA_HOME  # slow to import

    head_dim, chunk = args["q"].shape[3], args["options"].chunk
    if head_dim not in (64, 128, 256):
        return f"it takes head sizes 64, 128 and 256, not {head_dim}"
    if chunk is not None and chunk % args["cache"].shape[3]:
        return f"it needs tokens_per_block to divide the attention chunk of {chunk}"
    if CUDA_HOME is None or not shutil.which(Path(CUDA_HOME, "bin", "nvcc")):
        return "it builds its kernels with nvcc, which was not found"
    return None


BACKENDS = (
    triton_implementation("backends.triton_backend", _check_triton),
    Implementation(
        "flashinfer",
        f"{__package__}.flashinfer_backend",
        Support("cuda", TRITON_CAPABILITIES, HALF_DTYPES, ("flashinfer",), _check_flashinfer),
        automatic=False,  # its first use waits for nvcc
    ),
    Implementation("torch", f"{__package__}.torch_backend"),
)
