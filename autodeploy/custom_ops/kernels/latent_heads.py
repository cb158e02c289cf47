"""The two ends of absorbed MLA: the cache write, and each head's product with its expansion."""

import torch
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.cache_values import to_cache
from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.fp8 import as_bytes
from autodeploy.custom_ops.kernels.gemm_tiles import SKINNY_TOKENS, has_large_shared_memory
from autodeploy.custom_ops.kernels.heads import load_heads, rotation_arguments
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import blocks, power_of_two, unit_stride
from autodeploy.custom_ops.kernels.norm import norm_arguments
from autodeploy.custom_ops.kernels.rows import dense
from autodeploy.custom_ops.kernels.strips import kernel_weights, load_tile
from autodeploy.custom_ops.paged_mla_attention import split_expansion
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.custom_ops.rope import Rotation
from autodeploy.custom_ops.step import Step
from autodeploy.formats import Matrix, bits_per_weight

DEPTH = 32  # the least: Triton 3.6 compiles a shallower `tl.dot` of decoded 4-bit codes wrongly


@kernel()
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
        tl.store(entry + ranks, to_cache(normed, 1.0, cache), ranks < RANK)
    elif part == 1:
        turned_key = load_heads(
            key + token * key_stride + one, one == 0, token, None, cos, sin,
            None, 0.0, ROTARY, INTERLEAVED, WIDTH, BLOCK_WIDTH,
        )  # fmt: skip
        tl.store(entry + RANK + dims, to_cache(turned_key, 1.0, cache), dims < WIDTH)
    else:
        heads = tl.arange(0, BLOCK_HEADS)[:, None]
        turned = load_heads(
            q + token * q_stride + heads * (PLAIN + WIDTH) + PLAIN, heads < HEADS, token, None,
            cos, sin, None, 0.0, ROTARY, INTERLEAVED, WIDTH, BLOCK_WIDTH,
        )  # fmt: skip
        places = queries + (token * HEADS + heads) * (RANK + WIDTH) + RANK + dims
        tl.store(places, turned, (heads < HEADS) & (dims < WIDTH))


@kernel("token_count")
def head_products_kernel(
    x, weights, out, token_count, x_token, x_head, out_token, out_head,
    HEAD_ROWS: tl.constexpr, FOR_KEYS: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A head's first rows are [K, N] for its keys, and its last are [N, K] for its values."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    head, first = tl.program_id(1), tl.program_id(0) * BLOCK_N
    tokens = tl.program_id(2) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    columns, depth = first + tl.arange(0, BLOCK_N)[None, :], tl.arange(0, BLOCK_K)
    release_next(PDL)
    if FOR_KEYS:
        rows = depth[:, None]
        tile = load_tile(weights, head * HEAD_ROWS + rows, rows < K, first, BLOCK_N, DTYPE)
    else:
        rows = first + tl.arange(0, BLOCK_N)[:, None]
        tile = load_tile(weights, (head + 1) * HEAD_ROWS - N + rows, rows < N, 0, BLOCK_K, DTYPE).T
    wait_for_previous(PDL)
    mask = (tokens < token_count) & (depth[None, :] < K)
    values = tl.load(x + tokens * x_token + head * x_head + depth[None, :], mask, other=0.0)
    y = tl.dot(values, tile, input_precision="ieee")
    mask = (tokens < token_count) & (columns < N)
    tl.store(out + tokens * out_token + head * out_head + columns, y, mask)


def absorb_keys(queries: Tensor, expansion: Matrix, out: Tensor, pdl: bool) -> None:
    """From the queries' plain parts [tokens, heads, plain] to `out` [tokens, heads, rank]."""
    _head_products(queries, expansion, out, True, pdl)


def absorb_values(mixed: Tensor, expansion: Matrix, out: Tensor, pdl: bool) -> None:
    """From the weighted latents [tokens, heads, rank] to `out` [tokens, heads, value]."""
    _head_products(mixed, expansion, out, False, pdl)


def head_tile(x: Tensor, expansion: Matrix) -> tuple[int, int, int] | None:
    """Tokens and columns of a tile, and warps. None leaves the product to cuBLAS."""
    tokens, _, k = x.shape
    if tokens <= SKINNY_TOKENS:
        return SKINNY_TOKENS, 32 if x.element_size() == 2 else 16, 4
    # A tile is whole in depth, so it takes up to 192 KB of shared memory.
    fits = k <= 512 and bits_per_weight(expansion) == 16 and has_large_shared_memory()
    return (64, 128, 8) if fits and tokens <= 128 else None


def _head_products(x: Tensor, expansion: Matrix, out: Tensor, for_keys: bool, pdl: bool) -> None:
    x, (tokens, heads, k), n = unit_stride(x), x.shape, out.shape[-1]
    head_rows = expansion.shape[0] // heads
    if (tile := head_tile(x, expansion)) is None:
        keys, values = split_expansion(
            dense(expansion, pdl), heads, k if for_keys else head_rows - n
        )
        torch.bmm(x.transpose(0, 1), keys if for_keys else values.mT, out=out.transpose(0, 1))
        return
    (block_tokens, block_n, warps), block_k = tile, max(DEPTH, power_of_two(k))
    head_products_kernel[(blocks(n, block_n), heads, blocks(tokens, block_tokens))](
        x, kernel_weights(expansion), out, tokens, *x.stride()[:2], *out.stride()[:2], head_rows,
        for_keys, n, k, block_tokens, block_n, block_k, num_warps=warps, **chained(pdl),
    )  # fmt: skip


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
        q, latent, key, as_bytes(cache), step.device.cache_slots, queries,
        q.stride(0), latent.stride(0), key.stride(0), *norm_arguments(norm),
        heads, plain, rank, width, power_of_two(heads), power_of_two(rank), power_of_two(width),
        **rotation_arguments(rotation), **chained(pdl),
    )  # fmt: skip
    return queries
