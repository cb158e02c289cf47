"""QK-norm, RoPE and the cache write: a prologue of decode attention, and a kernel for prefill."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.cache_values import load_cache_scales, to_cache
from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.fp8 import as_bytes
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import blocks, power_of_two, unit_stride
from autodeploy.custom_ops.kernels.norm import inverse_rms, load_scale, norm_arguments
from autodeploy.custom_ops.rms_norm import Norm
from autodeploy.custom_ops.rope import Rotation
from autodeploy.custom_ops.step import Step

BLOCK_TOKENS = 16


@triton.jit
def load_heads(
    heads, valid, tokens, norm_weight, cos, sin,
    EPS: tl.constexpr, OFFSET: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Load, normalise and rotate the heads that start at the pointers `heads` [rows, 1]."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    x = tl.load(heads + dims, valid & (dims < HEAD_DIM), other=0.0).to(tl.float32)
    y = x * load_scale(norm_weight, dims, dims < HEAD_DIM, OFFSET)
    if cos is not None:
        if INTERLEAVED:
            partners, leads = dims ^ 1, dims % 2 == 0
        else:
            partners, leads = (dims + ROTARY // 2) % ROTARY, dims < ROTARY // 2
        turns = valid & (dims < ROTARY)
        other = tl.load(heads + partners, turns, other=0.0).to(tl.float32)
        other *= load_scale(norm_weight, partners, dims < ROTARY, OFFSET)
        y *= tl.load(cos + tokens * ROTARY + dims, turns, other=1.0).to(tl.float32)
        other *= tl.load(sin + tokens * ROTARY + dims, turns, other=0.0).to(tl.float32)
        y += tl.where(leads, -other, other)
    if EPS is not None:  # one factor for the whole head, so it commutes with the rotation
        y *= inverse_rms(tl.sum(x * x, 1), HEAD_DIM, EPS)[:, None]
    return y.to(heads.dtype.element_ty)


@triton.jit
def key_offsets(
    pages, positions, head, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, HEAD_DIM: tl.constexpr
):
    """Where keys start in the cache. `pages` is int64, since a pool can exceed 2**31 values."""
    return pages * (2 * KV_HEADS * PAGE * HEAD_DIM) + (head * PAGE + positions % PAGE) * HEAD_DIM


@triton.jit
def store_keys_values(
    cache, scales, slots, head, keys, values, valid,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Returns them as the cache holds them."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    pointers = cache + key_offsets(slots // PAGE, slots, head, KV_HEADS, PAGE, HEAD_DIM) + dims
    keys, values = to_cache(keys, scales[0], cache), to_cache(values, scales[1], cache)
    tl.store(pointers, keys, valid & (dims < HEAD_DIM))
    tl.store(pointers + KV_HEADS * PAGE * HEAD_DIM, values, valid & (dims < HEAD_DIM))
    return keys, values


@kernel("token_count")
def write_cache_kernel(
    cache_slots, out, token_count, cache, cache_scales, q, k, v, q_weight, k_weight, cos, sin,
    q_stride, k_stride, v_stride,
    Q_EPS: tl.constexpr, Q_OFFSET: tl.constexpr, K_EPS: tl.constexpr, K_OFFSET: tl.constexpr,
    ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program finishes one head of a few tokens: Q into `out`, or K and V into the cache.

    Q takes on K's scale, so that nothing need multiply the cached keys.
    """
    head = tl.program_id(0) % (HEADS + KV_HEADS)
    block = (tl.program_id(0) // (HEADS + KV_HEADS)).to(tl.int64)
    tokens = block * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    valid = tokens < token_count
    mask = valid & (dims < HEAD_DIM)
    release_next(PDL)
    wait_for_previous(PDL)
    if head < HEADS:
        queries = load_heads(
            q + tokens * q_stride + head * HEAD_DIM, valid, tokens, q_weight, cos, sin,
            Q_EPS, Q_OFFSET, ROTARY, INTERLEAVED, HEAD_DIM, BLOCK_D,
        )  # fmt: skip
        k_scale, _ = load_cache_scales(cache_scales, head // (HEADS // KV_HEADS), KV_HEADS)
        tl.store(out + (tokens * HEADS + head) * HEAD_DIM + dims, queries * k_scale, mask)
    else:
        kv_head = head - HEADS
        scales = load_cache_scales(cache_scales, kv_head, KV_HEADS)
        slots = tl.load(cache_slots + tokens, valid)
        values = tl.load(v + tokens * v_stride + kv_head * HEAD_DIM + dims, mask)
        keys = load_heads(
            k + tokens * k_stride + kv_head * HEAD_DIM, valid, tokens, k_weight, cos, sin,
            K_EPS, K_OFFSET, ROTARY, INTERLEAVED, HEAD_DIM, BLOCK_D,
        )  # fmt: skip
        store_keys_values(
            cache, scales, slots, kv_head, keys, values, valid, KV_HEADS, PAGE, HEAD_DIM, BLOCK_D
        )


def cache_arguments(heads: int, cache: Tensor, cache_scales: Tensor | None) -> dict[str, Any]:
    _, _, kv_heads, page, head_dim = cache.shape
    return {
        "cache": as_bytes(cache),
        "cache_scales": cache_scales,
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "PAGE": page,
        "HEAD_DIM": head_dim,
        "BLOCK_D": max(16, power_of_two(head_dim)),
    }


def head_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    q_norm: Norm | None,
    k_norm: Norm | None,
    rotation: Rotation | None,
    cache_scales: Tensor | None,
) -> dict[str, Any]:
    """The launch arguments of a kernel that starts from the raw Q, K and V."""
    arguments = cache_arguments(q.shape[2], cache, cache_scales)
    for name, x in (("q", q), ("k", k), ("v", v)):
        rows = unit_stride(x.flatten(2))
        arguments[name], arguments[f"{name}_stride"] = rows, rows.stride(1)
    arguments["q_weight"], arguments["Q_EPS"], arguments["Q_OFFSET"] = norm_arguments(q_norm)
    arguments["k_weight"], arguments["K_EPS"], arguments["K_OFFSET"] = norm_arguments(k_norm)
    return arguments | rotation_arguments(rotation)


def rotation_arguments(rotation: Rotation | None) -> dict[str, Any]:
    if rotation is None:
        return {"cos": None, "sin": None, "ROTARY": 0, "INTERLEAVED": False}
    return {
        "cos": rotation.cos.contiguous(),
        "sin": rotation.sin.contiguous(),
        "ROTARY": rotation.cos.shape[-1],
        "INTERLEAVED": rotation.interleaved,
    }


def write_cache(heads: dict[str, Any], step: Step, out: Tensor, pdl: bool = False) -> None:
    tokens = out.shape[1]
    write_cache_kernel[(blocks(tokens, BLOCK_TOKENS) * (heads["HEADS"] + heads["KV_HEADS"]),)](
        step.device.cache_slots, out, tokens, BLOCK_TOKENS=BLOCK_TOKENS, **heads, **chained(pdl),
    )  # fmt: skip
