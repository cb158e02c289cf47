from collections import Counter
from typing import Any, Literal

import torch
from pydantic import Field
from torch.fx import Node

from autodeploy.checkpoint.recipes import Filled
from autodeploy.checkpoint.slices import sliced, sliced_halves
from autodeploy.custom_ops import (
    Experts,
    attention,
    linear,
    moe,
    recurrence,
    select_rows,
    sparse_attention,
)
from autodeploy.custom_ops.collectives import all_gather, all_reduce
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import alike, arguments, behind, calls, is_pointwise, op_name, value
from autodeploy.transforms import Decline, Job, PassOptions, Stage, register_pass
from autodeploy.transforms.patterns import Call, Capture
from autodeploy.transforms.sharding.regions import Region, on_block_borders
from autodeploy.transforms.sharding.shares import Share

aten = torch.ops.aten

FEWEST_COLUMNS = 8  # for each rank
BY_HEADS = {attention: "attention", sparse_attention: "attention", recurrence: "recurrence"}
FIRST, SECOND = (Call(all_reduce, Capture(name)) for name in ("first", "second"))


class Options(PassOptions):
    experts: Literal["auto", "columns", "rank"] = Field(
        "auto", description="`auto` splits experts by columns if those divide, and else by rank"
    )


@register_pass(Stage.SHARDING, Options)
def detect_sharding(job: Job) -> None:
    """Leave each of `world_size` ranks its share of the heads, columns, experts and vocabulary.

    linear(f(linear(x, a)), b)  ->  all_reduce(linear(f(linear(x, a[rows])), b[:, rows]))
    moe(x, experts)             ->  all_reduce(moe(x, a share of the experts))
    linear(x, head)             ->  all_gather(linear(x, head[rows]))

    `f` is any graph of ops that treat heads or columns apart. The rest runs on every rank.
    """
    if job.config.world_size == 1:
        return
    head, plan = _head(job), Counter[str]()
    for node in sorted([*job.calls_of(linear), *job.calls_of(moe)], reverse=True):
        if not node._erased:  # or it was split along with a layer that it feeds
            split = _split_head if node is head else _split_block
            split = _split_experts if node.target is moe else split
            with job.site(node):
                plan[split(job, node)] += 1
    matches = job.report.matches
    job.rewrite(FIRST + SECOND, _reduce_once)
    job.rewrite(FIRST + Capture("gate") * SECOND, _reduce_once)
    job.report.matches = matches
    job.report.notes += [f"{how} x{count}" for how, count in reversed(plan.items())]


def _head(job: Job) -> Node:
    (node,) = job.calls_of(select_rows)
    while is_pointwise(node) or calls(node, select_rows, aten.to.dtype, aten.reshape.default):
        node = node.all_input_nodes[0]
    return node


def _own(job: Job, size: int, what: str) -> list[int]:
    """The start and stop of this rank's even share."""
    return Share.even(0, size, job.config.world_size, what).runs(job.module.meta.get("rank", 0))[0]


def _once(job: Job, bias: Node | None) -> Node | None:
    """A bias that a sum over the ranks must hold once."""
    if bias is None or not job.module.meta.get("rank"):
        return bias
    whole = bias.meta["recipe"]
    return job.edit.weight(Filled(whole.name, whole.shape, whole.dtype, 0))


def _split_head(job: Job, node: Node) -> str:
    args, edit = arguments(node), job.edit
    if len(args["weight"].users) > 1:
        raise Decline("the head is tied to the embedding, which every rank holds whole")
    rows = _own(job, value(node).shape[-1], "tokens of the vocabulary")
    with on_block_borders():
        weight, bias = (
            whole and edit.weight(sliced(whole.meta["recipe"], 0, *rows))
            for whole in (args["weight"], args["bias"])
        )
    logits = edit.amend(node, weight=weight, bias=bias)
    edit.replace(node, edit.call(all_gather, logits, job.config.world_size))
    return "head by vocabulary"


def _split_block(job: Job, node: Node) -> str:
    """Split a linear layer by its input's columns, and all that gives them."""
    args, ranks = arguments(node), job.config.world_size
    x, width = args["x"], value(args["x"]).shape[-1]
    source = behind(x, ("reshape", "to"))
    if len(source.users) > 1 or op_name(source) in ("rms_norm", "layer_norm"):
        raise Decline("every rank has its whole input and needs its whole output")
    if width < FEWEST_COLUMNS * ranks:
        raise Decline(f"{width} columns are too few to be worth an exchange")
    region = Region(job, node, x, Share.even(value(x).ndim - 1, width, ranks, "columns"))
    with on_block_borders():
        weight = sliced(args["weight"].meta["recipe"], 1, *_own(job, width, "columns"))
    how, x, edit = _describe(region), region.build(), job.edit.at(node)
    part = edit.call(linear, x, edit.weight(weight), _once(job, args["bias"]))
    edit.replace(node, edit.call(all_reduce, part))
    return how


def _describe(region: Region) -> str:
    for node, share in region.shares.items():
        if node.target in BY_HEADS:
            keys = region.shares[arguments(node)["k"]]
            heads, kv_heads = (f"{s.size} of {s.held.shape[1]}" for s in (share, keys))
            return f"{BY_HEADS[node.target]} by heads ({heads}, with keys {kv_heads})"
    last = next(iter(region.shares.values()))
    return f"MLP by columns ({last.size} of {last.held.shape[1]})"


def _split_experts(job: Job, node: Node) -> str:
    experts: Experts = arguments(node)["experts"]
    count, _, width = value(experts.down).shape
    reasons = []
    for way, split, size in (("columns", _by_columns, width), ("rank", _by_rank, count)):
        if job.options.experts not in ("auto", way):
            continue
        try:
            with on_block_borders():
                part = job.edit.amend(node, experts=split(job, experts))
        except Decline as decline:
            reasons.append(str(decline))
        else:
            job.edit.replace(node, job.edit.call(all_reduce, part))
            return f"experts by {way} ({size // job.config.world_size} of {size})"
    raise Decline("; ".join(reasons))


def _by_columns(job: Job, experts: Experts) -> Experts:
    own, edit = _own(job, value(experts.down).shape[2], "columns"), job.edit

    def rows(node: Node) -> Node:
        whole = node.meta["recipe"]
        return edit.weight(sliced_halves(whole, *own) if experts.gated else sliced(whole, 1, *own))

    return experts._replace(
        down=edit.weight(sliced(experts.down.meta["recipe"], 2, *own)),
        down_bias=_once(job, experts.down_bias),
        up=rows(experts.up),
        up_bias=experts.up_bias and rows(experts.up_bias),
    )


def _by_rank(job: Job, experts: Experts) -> Experts:
    own = _own(job, value(experts.down).shape[0], "experts")
    parts: dict[str, Any] = {
        name: job.edit.weight(sliced(node.meta["recipe"], 0, *own))
        for name, node in experts._asdict().items()
        if isinstance(node, Node)
    }
    return experts._replace(**parts, first=own[0])


def _reduce_once(edit: Editor, first: Node, second: Node, gate: Node | None = None) -> Node:
    """Routed and shared experts, or attention beside an MLP, need one exchange between them."""
    second = second if gate is None else edit.call(aten.mul.Tensor, gate, second)
    if not alike(first, second):
        raise Decline("two sums over the ranks differ in shape or dtype, so they stay apart")
    return edit.call(all_reduce, edit.call(aten.add.Tensor, first, second))
