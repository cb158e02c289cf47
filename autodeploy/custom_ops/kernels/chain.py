"""Programmatic dependent launch (PDL): a kernel starts while the ones before it still run.

A chained kernel calls `release_next`, loads what cannot be changing, calls `wait_for_previous`,
and only then reads activations or writes anything. Several earlier kernels may be running, so
before the wait it may read weights, the step's metadata, and cache entries from earlier steps.
At least one program of every launch must wait, or the next kernel's wait would prove nothing.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def chained(pdl: bool) -> dict[str, bool]:
    """The launch arguments that put a kernel in the chain, or leave it out."""
    return {"PDL": pdl, "launch_pdl": pdl}


@triton.jit
def release_next(PDL: tl.constexpr):
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait_for_previous(PDL: tl.constexpr):
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(pointers):
    """Start loading these addresses into the L2 cache."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
    )
