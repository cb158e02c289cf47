"""Adding up a token's partial results: its experts' outputs, or the splits of a product."""

import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import blocks

BLOCK = 1024


@kernel()
def sum_kernel(
    parts, residual, out,
    PARTS: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    release_next(PDL)
    wait_for_previous(PDL)
    y = tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(PARTS):
        y += tl.load(parts + (token * PARTS + part) * N + columns, columns < N).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + token * N + columns, columns < N).to(tl.float32)
    tl.store(out + token * N + columns, y, columns < N)


def sum_parts(parts: Tensor, residual: Tensor | None, out: Tensor, pdl: bool) -> Tensor:
    """From contiguous `parts` [tokens * parts, n] to `out` [tokens, n]."""
    tokens, n = out.shape
    sum_kernel[(tokens, blocks(n, BLOCK))](
        parts, residual, out, len(parts) // tokens, n, BLOCK, **chained(pdl)
    )
    return out
