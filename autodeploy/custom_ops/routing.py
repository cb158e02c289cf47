"""The usual ways in which a mixture of experts chooses."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.registry import Operand


class Router(NamedTuple):
    weight: Operand  # [experts, hidden]
    bias: Operand | None  # added to the logits
    correction: Operand | None  # added to the scores, for choosing only
    top_k: int
    sigmoid: bool  # otherwise the scores are a softmax
    renormalise: float | None  # if set, the chosen scores are divided by their sum plus this
    scale: float
    groups: int = 1
    top_groups: int = 1  # experts of the other groups get the score `excluded`
    group_by_best: int = 1  # a group's score is the sum of this many of its best: 1 or 2
    excluded: float = -torch.inf
    shared: int = 0  # this many further experts follow the routed ones; every token takes them


def route(x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    bias = None if router.bias is None else router.bias.float()
    return choose_experts(F.linear(x.float(), router.weight.float(), bias), router)


def choose_experts(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Each token's experts and their float32 weights, both [tokens, top_k + shared]."""
    scores = logits.sigmoid() if router.sigmoid else logits.softmax(-1)
    merits = scores if router.correction is None else scores + router.correction
    if router.correction is None and router.top_groups == router.groups:
        merits = logits  # the same order, without the ties of scores that saturate
    if router.top_groups < router.groups:
        grouped = merits.unflatten(-1, (router.groups, -1))
        best = grouped.topk(router.group_by_best).values.sum(-1).topk(router.top_groups).indices
        kept = grouped.new_zeros(grouped.shape[:2], dtype=torch.bool).scatter(1, best, True)
        merits = grouped.masked_fill(~kept[..., None], router.excluded).flatten(1)
    ids = merits.topk(router.top_k).indices
    weights = scores.gather(1, ids)
    if router.renormalise is not None:
        weights = weights / (weights.sum(-1, keepdim=True) + router.renormalise)
    shared = torch.arange(router.shared, device=ids.device).expand(len(ids), -1) + logits.shape[1]
    return torch.cat((ids, shared), 1), F.pad(weights * router.scale, (0, router.shared), value=1.0)
