"""The linear recurrence of Mamba, Mamba-2 and the gated and Kimi delta rules.

Each head keeps a matrix S [value_dim, key_dim], and for each token computes

    S = S * exp(rate * dt)
    S = S + outer(u, k)        u = dt * v in a state-space layer, beta * (v - S k) in a delta rule
    y = S q + skip * v

A state-space layer calls q, k and v its C, B and x. Mamba has a head for each channel.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.registry import Arguments, Operand, custom_op, triton_implementation
from autodeploy.custom_ops.step import StateSite, Step, carried

UNIT_EPS = 1e-6


class Decay(NamedTuple):
    """`dt` stands for `clamp(softplus(dt + bias), low, high)`, each part optional."""

    rate: Operand | None = None  # [heads, 1 or key_dim]; None is 1
    bias: Operand | None = None  # shaped like one token's dt
    softplus: bool = False
    low: float = -math.inf
    high: float = math.inf


class Delta(NamedTuple):
    """What makes a recurrence a delta rule. It also divides q by the root of key_dim."""

    beta: Operand  # [1, tokens, heads]
    unit: bool  # whether q and k are first scaled to length 1
    sigmoid: bool = False  # whether `beta` holds logits


def recurrence_state(args: Arguments) -> StateSite:
    return StateSite((*args["v"].shape[2:], args["k"].shape[3]), torch.float32)


def _check_triton(args: Arguments) -> str | None:
    key_dim = args["k"].shape[3]
    return f"it takes keys up to 256, not {key_dim}" if key_dim > 256 else None


@custom_op(
    triton_implementation("kernels.recurrence", _check_triton),
    fake=lambda args: args["v"].new_empty(args["v"].shape),
    syncs=True,
)
def recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    decay: Decay,
    delta: Delta | None = None,
    skip: Tensor | None = None,
    state: Tensor | None = None,
    step: Step | None = None,
) -> Tensor:
    """`q` and `k` are [1, tokens, groups, key_dim], and `v` is [1, tokens, heads, value_dim].

    `dt` is [1, tokens, heads, 1], or in a delta rule also [..., key_dim]. `skip` is [heads].
    With `state` and `step`, each sequence continues from its slot. Without, there is one sequence.
    """
    site, dtype = recurrence_state({"k": k, "v": v}), v.dtype
    sequences = carried(site, v, state, step)
    q, k, v, dt = (x[0].float() for x in (q, k, v, dt))
    dt = dt if decay.bias is None else dt + decay.bias
    dt = (F.softplus(dt) if decay.softplus else dt).clamp(decay.low, decay.high)
    if delta is not None:
        if delta.unit:
            q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPS) for x in (q, k))
        q, beta = q * q.shape[-1] ** -0.5, delta.beta[0, ..., None].float()
        beta = beta.sigmoid() if delta.sigmoid else beta

    out = torch.zeros_like(v) if skip is None else v * skip.float()[:, None]
    groups, key_dim = k.shape[1:]
    for tokens, matrices in sequences:
        rows = matrices.view(groups, -1, key_dim)
        for t in range(tokens.start, tokens.stop):
            matrices *= (dt[t] if decay.rate is None else dt[t] * decay.rate).exp()[:, None]
            if delta is None:
                u = dt[t] * v[t]
            else:
                u = beta[t] * (v[t] - (rows @ k[t, ..., None]).view_as(v[t]))
            rows.addcmul_(u.reshape(groups, -1, 1), k[t, :, None])
            out[t] += (rows @ q[t, ..., None]).view_as(v[t])
    return out[None].to(dtype)
