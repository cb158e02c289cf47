"""`torch.cat` along the last of three dimensions, for strided inputs, on which torch's is slow."""

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import power_of_two, unit_stride


@triton.jit
def copy_part(
    source, out, token_stride, head_stride,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    for first in tl.static_range(0, HEADS, 16):
        heads = first + tl.arange(0, 16)[:, None]
        mask = (heads < HEADS) & (columns < WIDTH)
        values = tl.load(source + token * token_stride + heads * head_stride + columns, mask)
        tl.store(out + (token * HEADS + heads) * OUT_WIDTH + columns, values, mask)


@kernel()
def join_kernel(
    left, right, out, left_token, left_head, right_token, right_head,
    HEADS: tl.constexpr, LEFT: tl.constexpr, RIGHT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    copy_part(left, out, left_token, left_head, HEADS, LEFT, LEFT + RIGHT, BLOCK)
    copy_part(right, out + LEFT, right_token, right_head, HEADS, RIGHT, LEFT + RIGHT, BLOCK)


def join_heads(left: Tensor, right: Tensor) -> Tensor:
    left, right = unit_stride(left), unit_stride(right)
    (tokens, heads, first), second = left.shape, right.shape[-1]
    out = left.new_empty(tokens, heads, first + second)
    join_kernel[(tokens,)](
        left, right, out, *left.stride()[:2], *right.stride()[:2],
        heads, first, second, power_of_two(max(first, second)),
    )  # fmt: skip
    return out
