"""The attention, mask and experts functions that transformers calls while a model is traced.

They leave opaque nodes in the graph, which export then turns into canonical ops.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

IMPLEMENTATION = "autodeploy"
PROBE_ROWS = 64

# Arguments of the attention function that do not change its result.
BOOKKEEPING = {"dropout", "use_cache", "position_ids", "cache_position", "logits_to_keep"}

_LIBRARY = torch.library.Library("autodeploy", "DEF")
_LIBRARY.define(
    "attention_site(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, Tensor? indices, "
    "float scale, float? softcap, str? objection) -> Tensor"
)
_LIBRARY.define(
    "expert_site(Tensor x, Tensor ids, Tensor weight, Tensor? bias, bool transposed) -> Tensor"
)
_LIBRARY.impl(
    "expert_site", lambda x, ids, w, _, flip: x.new_empty(ids.numel(), w.shape[1 + flip]), "Meta"
)
_LIBRARY.define(
    "conv_site(Tensor x, Tensor weight, Tensor? bias, str? activation, int dilation) -> Tensor"
)
_LIBRARY.define(
    "recurrence_site(Tensor q, Tensor k, Tensor v, Tensor dt, Tensor? rate, Tensor? bias, "
    "bool softplus, float low, float high, Tensor? skip, Tensor? beta, bool unit) -> Tensor"
)
_LIBRARY.impl("conv_site", lambda x, *_: x.new_empty(x.shape), "Meta")
_LIBRARY.impl("recurrence_site", lambda q, k, v, *_: v.new_empty(v.shape), "Meta")
_LIBRARY.define("causal_topk_site(Tensor scores, int top_k, int group) -> Tensor")
_LIBRARY.define("recent_site(Tensor x, int count) -> Tensor")
_LIBRARY.impl("recent_site", lambda x, n: x.new_empty(*x.shape[:2], n, x.shape[2]), "Meta")
_LIBRARY.impl(
    "causal_topk_site", lambda x, k, _: x.new_empty(*x.shape[:2], k, dtype=torch.int32), "Meta"
)
_LIBRARY.define("probe_rows(Tensor keys) -> Tensor")
_LIBRARY.define(
    "mask_marker(Tensor allowed, Tensor keys, int? local_size, ScalarType dtype) -> Tensor"
)
_LIBRARY.define("is_long_site(Tensor positions, int threshold) -> Tensor")
_LIBRARY.impl("attention_site", lambda q, k, v, *_: q.new_empty(*q.shape[:3], v.shape[3]), "Meta")
_LIBRARY.impl("probe_rows", lambda keys: keys.new_empty(PROBE_ROWS), "Meta")
_LIBRARY.impl(
    "mask_marker", lambda _, k, __, dtype: k.new_empty(1, 1, *k.shape * 2, dtype=dtype), "Meta"
)
_LIBRARY.impl("is_long_site", lambda positions, _: positions.new_empty(positions.shape), "Meta")

attention_site = torch.ops.autodeploy.attention_site.default
expert_site = torch.ops.autodeploy.expert_site.default
conv_site = torch.ops.autodeploy.conv_site.default
recurrence_site = torch.ops.autodeploy.recurrence_site.default
is_long_site = torch.ops.autodeploy.is_long_site.default
causal_topk_site = torch.ops.autodeploy.causal_topk_site.default
recent_site = torch.ops.autodeploy.recent_site.default
probe_rows = torch.ops.autodeploy.probe_rows.default
mask_marker = torch.ops.autodeploy.mask_marker.default


def unknown_argument(others: dict[str, Any]) -> str | None:
    """The name of an argument that a hook was given and that may change its result."""
    given = (name for name, x in others.items() if x is not None and name not in BOOKKEEPING)
    return next((name for name in given if not name.startswith(("output_", "return_dict"))), None)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    objection = None
    if name := unknown_argument(others):
        objection = f"attention takes the argument `{name}`, which autodeploy does not implement"
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    if attention_mask is None and not causal:
        objection = "attention is not causal"
    elif attention_mask is None and sliding_window is not None:
        objection = "attention has a window but no mask, so transformers' own kernels disagree"
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return attention_site(q, k, v, attention_mask, s_aux, indices, scale, softcap, objection), None


def _mask(
    kv_length: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    dtype: torch.dtype = torch.float32,
    **_: Any,
) -> Tensor:
    """Trace a few rows of the mask, so that they can be computed and classified after export."""
    keys, zero = torch.arange(kv_length), torch.zeros(1, 1, dtype=torch.long)
    allowed = mask_function(zero, zero, probe_rows(keys)[:, None], keys[None])
    if attention_mask is not None:
        allowed = allowed & attention_mask
    return mask_marker(allowed, keys, local_size, dtype)


def _experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Two opaque products, with the module's own activation traced between them."""
    x, ids, weights = hidden_states, top_k_index, top_k_weights

    def product(name: str, rows: Tensor) -> Tensor:
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return expert_site(rows, ids, getattr(module, name), bias, module.is_transposed)

    if module.has_gate:
        hidden = module._apply_gate(product("gate_up_proj", x))
    else:
        hidden = module.act_fn(product("up_proj", x))
    outputs = product("down_proj", hidden)
    if getattr(module, "has_post_expert_norm", False):
        outputs = module._apply_post_expert_norm(outputs, ids.flatten())
    return mix_experts(outputs, weights).to(x.dtype)


def mix_experts(outputs: Tensor, weights: Tensor) -> Tensor:
    return (outputs.view(*weights.shape, outputs.shape[-1]) * weights[..., None]).sum(1)


ExpertsInterface.register(IMPLEMENTATION, _experts)
AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
