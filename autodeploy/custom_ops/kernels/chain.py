"""Programmatic dependent launch (PDL): a kernel starts while the ones before it still run.

A chained kernel calls `release_next`, loads what cannot be changing, calls `wait_for_previous`,
and only then reads activations or writes anything. Several earlier kernels may be running, so
before the wait it may read weights, the step's metadata, and cache entries from earlier steps.
At least one program of every launch must wait, or the next kernel's wait would prove nothing.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, num_threads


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
def prefetch_ranges(pointers, counts):
    """Start loading `counts` values from each pointer on into L2. Give each thread at most one."""
    addresses = pointers.to(tl.int64)
    sizes = counts.to(tl.int32) * (pointers.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; "
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r", [addresses & -16, sizes & -16], tl.int32, False, 1,
    )  # fmt: skip


@triton.jit
def spread_lanes():
    """A number for each thread, such that the lowest lie in different warps."""
    threads = tl.arange(0, num_threads())
    return threads % 32 * (num_threads() // 32) + threads // 32


@triton.jit
def prefetch(pointers):
    """Start loading these addresses into the L2 cache."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
    )
