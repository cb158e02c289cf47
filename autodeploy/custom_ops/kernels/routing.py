"""`choose_experts`, one warp a token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import power_of_two
from autodeploy.custom_ops.routing import Router

TAKEN = tl.constexpr(-(2**31))


@triton.jit
def sort_keys(merits, valid):
    """Integers in the order of the floats, since a warp reduces integers in one instruction.

    Even NaN gets a key above TAKEN, so the chosen experts always exist.
    """
    bits = merits.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    return tl.where(valid, tl.maximum(keys, TAKEN + 1), TAKEN)


@triton.jit
def first_best(keys, index):
    return tl.min(tl.where(keys == tl.max(keys), index, 2**30))


@kernel()
def route_kernel(
    logits, bias, correction, ids, weights,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, RENORMALISE: tl.constexpr,
    SCALE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BY_BEST: tl.constexpr,
    EXCLUDED: tl.constexpr, SHARED: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr, BLOCK_MEMBERS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_MEMBERS)[None, :]
    experts = groups * (EXPERTS // GROUPS) + members
    valid = (groups < GROUPS) & (members < EXPERTS // GROUPS)
    release_next(PDL)
    shift = 0.0 if correction is None else tl.load(correction + experts, valid, other=0.0)
    wait_for_previous(PDL)
    x = tl.load(logits + token * EXPERTS + experts, valid, other=float("-inf"))
    if bias is not None:
        x += tl.load(bias + experts, valid, other=0.0)
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    merits = x if correction is None and TOP_GROUPS == GROUPS else scores + shift

    if TOP_GROUPS < GROUPS:
        candidates = tl.where(valid, merits, float("-inf"))
        totals, best = tl.max(candidates, 1, return_indices=True, keep_dims=True)
        if BY_BEST == 2:
            totals += tl.max(tl.where(members == best, float("-inf"), candidates), 1)[:, None]
        group_keys = sort_keys(totals, groups < GROUPS)
        for _ in tl.static_range(TOP_GROUPS):
            group_keys = tl.where(groups == first_best(group_keys, groups), TAKEN, group_keys)
        merits = tl.where(group_keys == TAKEN, merits, EXCLUDED)

    keys, slots = sort_keys(merits, valid), tl.full(experts.shape, TOP_K, tl.int32)
    for slot in tl.static_range(TOP_K):
        chosen = valid & (experts == first_best(keys, experts))
        keys, slots = tl.where(chosen, TAKEN, keys), tl.where(chosen, slot, slots)
    if RENORMALISE is not None:
        scores /= tl.sum(tl.where(slots < TOP_K, scores, 0.0)) + RENORMALISE
    first = token * (TOP_K + SHARED)
    tl.store(ids + first + slots, experts, slots < TOP_K)
    tl.store(weights + first + slots, scores * SCALE, slots < TOP_K)
    for extra in tl.static_range(SHARED):
        tl.store(ids + first + TOP_K + extra, EXPERTS + extra)
        tl.store(weights + first + TOP_K + extra, 1.0)


def choose_experts(logits: Tensor, router: Router, pdl: bool) -> tuple[Tensor, Tensor]:
    """As the reference, for contiguous float32 logits that still lack the router's bias."""
    tokens, experts = logits.shape
    ids = logits.new_empty((tokens, router.top_k + router.shared), dtype=torch.int32)
    weights = logits.new_empty(ids.shape)
    route_kernel[(tokens,)](
        logits, router.bias, router.correction, ids, weights, experts, router.top_k, router.sigmoid,
        router.renormalise, router.scale, router.groups, router.top_groups, router.group_by_best,
        router.excluded, router.shared,
        power_of_two(router.groups), power_of_two(experts // router.groups),
        num_warps=1, **chained(pdl),
    )  # fmt: skip
    return ids, weights
