"""The attention backends, and what each supports.

A backend is a module with its implementations of `paged_attention` and `paged_mla_attention`, and
`Planner`, a subclass of `planner.BasePlanner` that prepares each step for them.
"""

import shutil
from pathlib import Path

import torch

from autodeploy.custom_ops.registry import (
    HALF_DTYPES,
    TRITON_CAPABILITIES,
    Arguments,
    Capabilities,
    Check,
    Implementation,
    Support,
    triton_implementation,
)
from autodeploy.formats.codes import E4M3


def _check_triton(args: Arguments) -> str | None:
    _, _, heads, head_dim = args["q"].shape
    if head_dim > 256:
        return f"it takes head sizes up to 256, not {head_dim}"
    if (group := heads // args["k"].shape[2]) > 64:
        return f"it takes up to 64 query heads for each KV head, not {group}"
    return None


def _check_flashinfer(args: Arguments) -> str | None:
    head_dim, chunk = args["q"].shape[3], args["options"].chunk
    if head_dim not in (64, 128, 256):
        return f"it takes head sizes 64, 128 and 256, not {head_dim}"
    if args["options"].slopes is not None:
        return "it does not take ALiBi's slopes"
    if chunk is not None and chunk % args["cache"].shape[3]:
        return f"it needs tokens_per_block to divide the attention chunk of {chunk}"
    return _check_flashinfer_cache(args)


def _check_triton_mla(args: Arguments) -> str | None:
    rank, rotary, head_dim = args["latent"].shape[-1], args["key"].shape[-1], args["q"].shape[-1]
    if head_dim > 512:
        return f"it takes query heads up to 512, not {head_dim}"
    if rank > 512 or rotary > 128:
        return f"it takes latents up to 512 and rotary keys up to 128, not {rank} and {rotary}"
    return None


def _check_flashinfer_mla(args: Arguments) -> str | None:
    rank, rotary = args["latent"].shape[-1], args["key"].shape[-1]
    if (rank, rotary) != (512, 64):
        return f"it takes latents of 512 and rotary keys of 64, not {rank} and {rotary}"
    if (heads := args["q"].shape[2]) > 128:
        return f"it takes up to 128 heads of latent attention, not {heads}"
    if args["cache"].dtype == E4M3 and args["q"].dtype != torch.bfloat16:
        return "it reads an FP8 cache of latents only in bfloat16"
    return _check_triton_mla(args) or _check_flashinfer_cache(args)


def _check_flashinfer_cache(args: Arguments) -> str | None:
    if args["cache"].dtype not in (args["q"].dtype, E4M3):
        return "it needs a cache in FP8 or in the model's dtype"
    return _lacks_nvcc()


def _lacks_nvcc() -> str | None:
    from torch.utils.cpp_extension import CUDA_HOME  # slow to import

    if CUDA_HOME is None or not shutil.which(Path(CUDA_HOME, "bin", "nvcc")):
        return "it builds its kernels with nvcc, which was not found"
    return None


def _backends(
    check_triton: Check,
    check_flashinfer: Check,
    capabilities: Capabilities,
    flashinfer_fp8: Capabilities | None = None,
) -> tuple[Implementation, ...]:
    flashinfer = Support(
        "cuda", capabilities, HALF_DTYPES, ("flashinfer",), check_flashinfer, flashinfer_fp8
    )
    return (
        triton_implementation("backends.triton_backend", check_triton, capabilities),
        # Its first use waits for nvcc.
        Implementation(
            "flashinfer", f"{__package__}.flashinfer_backend", flashinfer, automatic=False
        ),
        Implementation("torch", f"{__package__}.torch_backend"),
    )


BACKENDS = _backends(_check_triton, _check_flashinfer, TRITON_CAPABILITIES)

# A tile of latents needs more shared memory than the other GPUs have.
MLA_BACKENDS = _backends(
    _check_triton_mla, _check_flashinfer_mla, ((8, 0), (9, 0), (10, 0), (10, 3)), ((9, 0),)
)
