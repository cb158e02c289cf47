"""Stand-ins for the functions with which transformers' models convolve and scan along tokens."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule
from transformers.activations import ACT2FN

from autodeploy.custom_ops import Decay, Delta, causal_conv, recurrence
from autodeploy.export.hooks import check_arguments, conv_site, recurrence_site
from autodeploy.export.refusal import refuse
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import static_shape, value

# Arguments that choose among ways to compute the same result.
TUNING = {"chunk_size", "use_mambapy", "use_associative_scan"}


def _check(others: dict[str, Any]) -> None:
    check_arguments("a recurrent layer", {k: v for k, v in others.items() if k not in TUNING})


def _conv(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None,
    activation: str | None = None, dilation: int = 1, **others: Any,
) -> Tensor:  # fmt: skip
    _check(others)
    fused = "silu" if activation in ("silu", "swish") else None
    y = conv_site(hidden_states.transpose(1, 2), weight, bias, fused, dilation)
    return (y if fused or activation is None else ACT2FN[activation](y)).transpose(1, 2)


def _mamba(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
    z: Tensor | None = None, delta_bias: Tensor | None = None, delta_softplus: bool = False,
    return_last_state: bool = False, **others: Any,
) -> Any:  # fmt: skip
    _check(others)
    q, k = (x.transpose(1, 2).unsqueeze(2) for x in (C, B))
    v, dt = (x.transpose(1, 2).unsqueeze(3) for x in (hidden_states, dt))
    bias = None if delta_bias is None else delta_bias.unsqueeze(1)
    y = recurrence_site(q, k, v, dt, A, bias, delta_softplus, -math.inf, math.inf, D, None, False)
    y = y.squeeze(3) if z is None else y.squeeze(3) * F.silu(z.transpose(1, 2))
    return (y.transpose(1, 2), None) if return_last_state else y.transpose(1, 2)


def _mamba2(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int,
    D: Tensor | None = None, dt_bias: Tensor | None = None, initial_states: Tensor | None = None,
    dt_softplus: bool = False, dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False, **others: Any,
) -> Any:  # fmt: skip
    _check(others | {"initial_states": initial_states})
    dt, rate = dt.unsqueeze(3), A.unsqueeze(1)
    bias = None if dt_bias is None else dt_bias.unsqueeze(1)
    y = recurrence_site(C, B, hidden_states, dt, rate, bias, dt_softplus, *dt_limit, D, None, False)
    return (y, None) if return_final_states else y


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False, **others: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    _check(others)
    dt, decay = g.unsqueeze(3) if g.ndim == 3 else g, Decay()
    return recurrence_site(query, key, value, dt, *decay, None, beta, use_qk_l2norm_in_kernel), None


STAND_INS: dict[str, Any] = {
    "causal_conv1d_fn": _conv,
    "mamba_selective_scan": _mamba,
    "mamba2_chunk_scan": _mamba2,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
}


def canonicalize_recurrences(module: GraphModule) -> None:
    edit = Editor(module)
    for site in [n for n in module.graph.nodes if n.target in (conv_site, recurrence_site)]:
        args: Any = site.args
        per_token = args[:1] if site.target is conv_site else args[:4]
        if any(static_shape(value(x))[:2] != [1, -1] for x in per_token):
            raise refuse(site, "a recurrent layer does not run once along the tokens")
        if site.target is conv_site:
            edit.at(site).replace(site, edit.call(causal_conv, *args))
            continue
        q, k, v, dt, *decay, skip, beta, unit = args
        if skip is not None and value(skip).shape != value(v).shape[2:3]:
            raise refuse(site, "a recurrence's skip weight is not one value for each head")
        delta = beta and Delta(beta, unit)
        edit.at(site).replace(site, edit.call(recurrence, q, k, v, dt, Decay(*decay), delta, skip))
