"""The two ends of absorbed MLA: the cache write, and each head's product with its expansion."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.heads import load_heads, rotation_arguments
from autodeploy.custom_ops.kernels.layout import blocks, power_of_two, unit_stride
from autodeploy.custom_ops.kernels.norm import norm_arguments
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.custom_ops.rope import Rotation
from autodeploy.custom_ops.step import Step

BLOCK_TOKENS = 16  # of `head_products`; cuBLAS takes larger steps


@triton.jit
def write_latents_kernel(
    q, latent, key, cache, cache_slots, queries, q_stride, latent_stride, key_stride,
    norm_weight, EPS: tl.constexpr, OFFSET: tl.constexpr,
    HEADS: tl.constexpr, PLAIN: tl.constexpr, RANK: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_RANK: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
    cos, sin, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """For one token, a program stores the latent, the rotary key, or the queries' rotary parts."""
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    one, dims = tl.zeros([1, 1], tl.int32), tl.arange(0, BLOCK_WIDTH)[None, :]
    release_next(PDL)
    entry = cache + tl.load(cache_slots + token) * (RANK + WIDTH)
    wait_for_previous(PDL)
    if part == 0:
        ranks = tl.arange(0, BLOCK_RANK)[None, :]
        normed = load_heads(
            latent + token * latent_stride + one, one == 0, token, norm_weight, None, None,
            EPS, OFFSET, 0, False, RANK, BLOCK_RANK,
        )  # fmt: skip
        tl.store(entry + ranks, normed, ranks < RANK)
    elif part == 1:
        turned_key = load_heads(
            key + token * key_stride + one, one == 0, token, None, cos, sin,
            None, 0.0, ROTARY, INTERLEAVED, WIDTH, BLOCK_WIDTH,
        )  # fmt: skip
        tl.store(entry + RANK + dims, turned_key, dims < WIDTH)
    else:
        heads = tl.arange(0, BLOCK_HEADS)[:, None]
        turned = load_heads(
            q + token * q_stride + heads * (PLAIN + WIDTH) + PLAIN, heads < HEADS, token, None,
            cos, sin, None, 0.0, ROTARY, INTERLEAVED, WIDTH, BLOCK_WIDTH,
        )  # fmt: skip
        places = queries + (token * HEADS + heads) * (RANK + WIDTH) + RANK + dims
        tl.store(places, turned, (heads < HEADS) & (dims < WIDTH))


@triton.jit(do_not_specialize=["token_count"])
def head_products_kernel(
    x, weight, out, token_count, x_token, x_head, out_token, out_head,
    weight_head, WEIGHT_K: tl.constexpr, WEIGHT_N: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    head, columns = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    tokens, depth = tl.arange(0, BLOCK_TOKENS)[:, None], tl.arange(0, BLOCK_K)
    release_next(PDL)
    pointers = weight + head * weight_head + depth[:, None] * WEIGHT_K + columns * WEIGHT_N
    mask = (depth[:, None] < K) & (columns < N)
    tile = tl.load(pointers, mask, other=0.0, eviction_policy="evict_first")
    wait_for_previous(PDL)
    mask = (tokens < token_count) & (depth[None, :] < K)
    values = tl.load(x + tokens * x_token + head * x_head + depth[None, :], mask, other=0.0)
    y = tl.dot(values, tile, input_precision="ieee")
    mask = (tokens < token_count) & (columns < N)
    tl.store(out + tokens * out_token + head * out_head + columns, y, mask)


def head_products(x: Tensor, weight: Tensor, out: Tensor, pdl: bool) -> Tensor:
    """`x` [tokens, heads, K] times `weight` [heads, K, N], into `out` [tokens, heads, N]."""
    x, tokens, (heads, k, n) = unit_stride(x), len(x), weight.shape
    if tokens > BLOCK_TOKENS:
        torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))
        return out
    block_n = 32 if x.element_size() == 2 else 16
    head_products_kernel[(blocks(n, block_n), heads)](
        x, weight, out, tokens, *x.stride()[:2], *out.stride()[:2], *weight.stride(), n, k,
        BLOCK_TOKENS, block_n, max(16, power_of_two(k)), **chained(pdl),
    )  # fmt: skip
    return out


def write_latents(
    q: Tensor,
    latent: Tensor,
    key: Tensor,
    cache: Tensor,
    step: Step,
    norm: Norm | None,
    rotation: Rotation | None,
    pdl: bool = False,
) -> Tensor:
    """Write the cache. Returns queries [tokens, heads, rank + rotary], only the rotary part set."""
    heads, rank, width = q.shape[2], latent.shape[-1], key.shape[-1]
    plain = q.shape[3] - width
    q, latent, key = (unit_stride(x[0].flatten(1)) for x in (q, latent, key))
    queries = q.new_empty(len(q), heads, rank + width)
    write_latents_kernel[(len(q), 3)](
        q, latent, key, cache, step.device.cache_slots, queries,
        q.stride(0), latent.stride(0), key.stride(0), *norm_arguments(norm),
        heads, plain, rank, width, power_of_two(heads), power_of_two(rank), power_of_two(width),
        **rotation_arguments(rotation), **chained(pdl),
    )  # fmt: skip
    return queries
