"""Values on their way into and out of a KV cache, which may hold FP8 as bytes."""

import triton
import triton.language as tl

from autodeploy.custom_ops.kernels.fp8 import from_e4m3, to_e4m3


@triton.jit
def to_cache(x, scale, cache):
    """Only an FP8 cache has a scale."""
    if cache.dtype.element_ty == tl.uint8:
        x = to_e4m3(x.to(tl.float32) / scale)
    return x.to(cache.dtype.element_ty)


@triton.jit
def from_cache(x, DTYPE: tl.constexpr):
    if x.dtype == tl.uint8:
        x = from_e4m3(x)
    return x.to(DTYPE)


@triton.jit
def load_cache_scales(scales, head, KV_HEADS: tl.constexpr):
    """What a head's cached keys and values must be multiplied by."""
    k_scale, v_scale = 1.0, 1.0
    if scales is not None:
        k_scale, v_scale = tl.load(scales + head), tl.load(scales + KV_HEADS + head)
    return k_scale, v_scale
