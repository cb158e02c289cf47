"""`rope`, where it cannot be folded into attention."""

import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.heads import load_heads
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import blocks, power_of_two, unit_stride
from autodeploy.custom_ops.rope import Rotation


@kernel()
def rope_kernel(
    x, cos, sin, out, token_stride, head_stride,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    release_next(PDL)
    wait_for_previous(PDL)
    y = load_heads(
        x + token * token_stride + heads * head_stride, heads < HEADS, token + heads * 0, None,
        cos, sin, None, 0.0, ROTARY, INTERLEAVED, HEAD_DIM, BLOCK_D,
    )  # fmt: skip
    tl.store(
        out + (token * HEADS + heads) * HEAD_DIM + dims, y, (heads < HEADS) & (dims < HEAD_DIM)
    )


def rope(x: Tensor, rotation: Rotation, pdl: bool = False) -> Tensor:
    out, x, (_, tokens, heads, head_dim) = x.new_empty(x.shape), unit_stride(x), x.shape
    block_d = power_of_two(head_dim)
    block_heads = min(power_of_two(heads), max(1, 1024 // block_d))
    rope_kernel[(tokens, blocks(heads, block_heads))](
        x, rotation.cos.contiguous(), rotation.sin.contiguous(), out, x.stride(1), x.stride(2),
        heads, head_dim, rotation.cos.shape[-1], rotation.interleaved, block_heads, block_d,
        **chained(pdl),
    )  # fmt: skip
    return out
