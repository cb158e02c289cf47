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


def _opaque(schema: str, result: Callable[..., Tensor]) -> Any:
    """An op that can only be traced. `result` makes an empty tensor of the right shape."""
    name = _LIBRARY.define(f"{schema} -> Tensor")
    _LIBRARY.impl(name, result, "Meta")
    return getattr(torch.ops.autodeploy, name).default


attention_site = _opaque(
    "attention_site(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, Tensor? indices, "
    "float scale, float? softcap, str? objection)",
    lambda q, k, v, *_: q.new_empty(*q.shape[:3], v.shape[3]),
)
probe_rows = _opaque("probe_rows(Tensor keys)", lambda keys: keys.new_empty(PROBE_ROWS))
mask_marker = _opaque(
    "mask_marker(Tensor allowed, Tensor keys, int? local_size, ScalarType dtype)",
    lambda _, keys, __, dtype: keys.new_empty(1, 1, *keys.shape * 2, dtype=dtype),
)
expert_site = _opaque(
    "expert_site(Tensor x, Tensor ids, Tensor weight, Tensor? bias, bool transposed)",
    lambda x, ids, weight, _, flip: x.new_empty(ids.numel(), weight.shape[1 + flip]),
)
conv_site = _opaque(
    "conv_site(Tensor x, Tensor weight, Tensor? bias, str? activation, int dilation)",
    lambda x, *_: x.new_empty(x.shape),
)
recurrence_site = _opaque(
    "recurrence_site(Tensor q, Tensor k, Tensor v, Tensor dt, Tensor? rate, Tensor? bias, "
    "bool softplus, float low, float high, Tensor? skip, Tensor? beta, bool unit)",
    lambda q, k, v, *_: v.new_empty(v.shape),
)
recent_site = _opaque(
    "recent_site(Tensor x, int count)",
    lambda x, count: x.new_empty(*x.shape[:2], count, x.shape[2]),
)
causal_topk_site = _opaque(
    "causal_topk_site(Tensor scores, int top_k, int group)",
    lambda scores, top_k, _: scores.new_empty(*scores.shape[:2], top_k, dtype=torch.int32),
)
is_long_site = _opaque(
    "is_long_site(Tensor positions, int threshold, bool dynamic)",
    lambda x, *_: x.new_empty(x.shape),
)


def unknown_argument(others: dict[str, Any]) -> str | None:
    """The name of an argument that a hook was given and that may change its result."""
    given = (name for name, x in others.items() if x is not None and name not in BOOKKEEPING)
    return next((name for name in given if not name.startswith(("output_", "return_dict"))), None)


def check_arguments(what: str, others: dict[str, Any]) -> None:
    """A stand-in that passed over an argument would give another result than its original."""
    if name := unknown_argument(others):
        raise NotImplementedError(f"{what} takes the argument `{name}`")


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
