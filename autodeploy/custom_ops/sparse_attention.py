"""Attention over the few earlier tokens that an indexer picks for each query.

An index is a row of the per-token state: `page * tokens_per_block + offset`, which every layer
shares, or without a state, a position.
"""

import torch
from torch import Tensor

from autodeploy.custom_ops.paged_mla_attention import head_sizes, split_expansion
from autodeploy.custom_ops.registry import Arguments, Scratch, custom_op
from autodeploy.custom_ops.step import StateSite, Step

NO_TOKEN = -1  # fills the indices of a query that has too few tokens before it
BLOCK_VALUES = 1 << 26  # queries are taken in blocks, whose temporaries hold about this many


def _scratch(args: Arguments) -> Scratch:
    return Scratch(fixed=3 * 4 * BLOCK_VALUES)


def indexer_state(args: Arguments) -> StateSite:
    return StateSite(tuple(args["k"].shape[2:]), args["k"].dtype, per_token=True)


def _fake_indices(args: Arguments) -> Tensor:
    k, width = args["k"], (args["top_k"] + 1) * args["group"] - 1
    return k.new_empty(*k.shape[:2], width, dtype=torch.int64)


@custom_op(fake=_fake_indices, syncs=True, scratch=_scratch)
def sparse_indices(
    q: Tensor,
    k: Tensor,
    weights: Tensor | None,
    top_k: int,
    group: int,
    state: Tensor | None = None,
    step: Step | None = None,
) -> Tensor:
    """For each token, the `top_k` finished groups with the largest sum of `weights * relu(q . k)`.

    A group's key is its last token's. The tokens of the unfinished group are always taken.
    `q` is [1, tokens, heads, width], `k` is [1, tokens, width] and `weights` [1, tokens, heads].
    """
    out = _fake_indices({"k": k, "top_k": top_k, "group": group})[0].fill_(NO_TOKEN)
    members = torch.arange(group, device=k.device)
    if state is None or step is None:
        state, sequences = k[0], [(slice(0, len(out)), torch.arange(len(out), device=k.device))]
    else:
        state[step.device.cache_slots] = k[0]
        offsets = torch.arange(step.tokens_per_block, device=k.device)
        sequences = [
            (tokens, (pages[:, None] * len(offsets) + offsets).flatten()[:length])
            for tokens, pages, length in step.sequences()
        ]
    for tokens, rows in sequences:
        keys = state[rows[group - 1 :: group]].float()
        positions = torch.arange(len(rows), device=k.device)
        block = max(1, BLOCK_VALUES // (len(rows) * q.shape[2]))
        for start in range(tokens.start, tokens.stop, block):
            part = slice(start, min(start + block, tokens.stop))
            scores = (q[0, part].float() @ keys.T).relu()
            scores = (scores if weights is None else scores * weights[0, part, :, None]).sum(1)
            own = positions[len(rows) - tokens.stop + start :][: len(scores), None]
            finished = (own + 1) // group
            scores = scores.masked_fill(positions[: len(keys)] >= finished, -torch.inf)
            best = scores.topk(min(top_k, len(keys)))[1]
            best = best.masked_fill(best >= finished, len(rows))  # which is beyond every query
            chosen = (best[..., None] * group + members).flatten(1)
            chosen = torch.cat((chosen, finished * group + members[:-1]), 1)
            found = rows[chosen.clamp(max=len(rows) - 1)]
            out[part, : chosen.shape[1]] = found.masked_fill(chosen > own, NO_TOKEN)
    return out[None]


def sparse_state(args: Arguments) -> StateSite:
    (heads, key_width), value_width = args["k"].shape[2:], args["v"].shape[3]
    return StateSite((heads, value_width + key_width), args["k"].dtype, per_token=True)


def _fake(args: Arguments) -> Tensor:
    q, width = args["q"], args["v"].shape[3]
    if args["expansion"] is not None:
        width = head_sizes(args["expansion"], q, args["k"])[1]
    return q.new_empty(*q.shape[:3], width)


@custom_op(fake=_fake, scratch=_scratch)
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    scale: float,
    sinks: Tensor | None = None,
    expansion: Tensor | None = None,
    state: Tensor | None = None,
    step: Step | None = None,
) -> Tensor:
    """As `attention`, but each query sees only its `indices` [1, tokens, top_k].

    With `expansion`, this is latent attention: `v` is the latent and `k` the rotary key.
    """
    entries, (kv_heads, value_width) = torch.cat((v[0], k[0]), -1), v.shape[2:]
    if state is not None and step is not None:
        state[step.device.cache_slots], entries = entries, state
    q = q.float()
    if expansion is not None:
        plain, _ = head_sizes(expansion, q, k)
        for_keys, for_values = split_expansion(expansion.float(), q.shape[2], plain)
        absorbed = torch.einsum("bthp,hpr->bthr", q[..., :plain], for_keys)
        q = torch.cat((absorbed, q[..., plain:]), -1)

    block, parts = max(1, BLOCK_VALUES // (indices.shape[2] * entries[0].numel())), []
    for queries, chosen in zip(q[0].split(block), indices[0].split(block), strict=True):
        absent = chosen == NO_TOKEN
        seen = entries[chosen].masked_fill(absent[..., None, None], 0).transpose(1, 2).float()
        scores = queries.unflatten(1, (kv_heads, -1)) @ seen[..., -q.shape[3] :].mT * scale
        scores = scores.masked_fill(absent[:, None, None], torch.finfo(scores.dtype).min)
        if sinks is not None:
            extra = sinks.float().view(kv_heads, -1, 1).expand(*scores.shape[:3], 1)
            scores = torch.cat((scores, extra), -1)
        parts.append(scores.softmax(-1)[..., : chosen.shape[1]] @ seen[..., :value_width])
    out = torch.cat(parts).flatten(1, 2)
    if expansion is not None:
        out = torch.einsum("thr,hvr->thv", out, for_values)
    return out[None].to(v.dtype)
