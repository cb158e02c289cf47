from functools import partial

import torch
from torch.fx import Node

from autodeploy.custom_ops import AttentionOptions, attention, linear, paged_mla_attention
from autodeploy.custom_ops.paged_mla_attention import LatentSite
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import arguments, calls, origin, static_shape, value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.cache_init.caches import add_cache
from autodeploy.transforms.patterns import Anything, Call, Capture, Scalar, columns

aten = torch.ops.aten

PLAIN = Scalar("plain")
EXPANDED = Call(aten.reshape.default, Call(linear, Capture("latent"), Capture("expansion")), ...)
SHARED_KEY = Call(aten.expand.default, Capture("key"), ...)
K = Call(aten.cat.default, [columns(EXPANDED, 0, PLAIN), SHARED_KEY], -1)
V = columns(EXPANDED, PLAIN, Scalar("end"))


@register_pass(Stage.CACHE_INIT)
def insert_cached_mla_attention(job: Job) -> None:
    """Cache only the latent and the rotary key where a model expands K and V from them.

    kv = linear(latent, w); attention(q, cat(kv[..., :n], key), kv[..., n:])
        ->  paged_mla_attention(q, latent, key, w, caches[i], step)

    A site that is left alone gets an ordinary, much larger cache.
    """
    pattern = Call(attention, Capture("q"), K, V, Anything("options"), Anything("sinks"))
    job.rewrite(pattern, partial(to_mla, job))
    explained = {site.module for site in job.report.declined}
    for site in job.calls_of(attention):
        q, k, v = (_nearest_products(arguments(site)[name]) for name in "qkv")
        if v < k and v.isdisjoint(q) and origin(site).module not in explained:
            job.decline(site, "K and V share an expansion, but not in a form that is recognised")


def _nearest_products(node: Node) -> set[Node]:
    if calls(node, linear, aten.linear.default):
        return {node}
    return set().union(*map(_nearest_products, node.all_input_nodes))


def check_latent(q: Node, latent: Node, key: Node, expansion: Node, end: int) -> None:
    heads, (outputs, rank) = value(q).shape[2], value(expansion).shape
    if outputs != heads * end or static_shape(value(key))[:3] != [1, -1, 1]:
        raise Decline("the latent and the rotary key are not shared by all heads")
    if static_shape(value(latent)) != [1, -1, rank]:
        raise Decline("the latent is not one row for each token")


def to_mla(
    job: Job,
    edit: Editor,
    q: Node,
    latent: Node,
    key: Node,
    expansion: Node,
    end: int,
    options: AttentionOptions,
    sinks: Node | None,
) -> Node:
    if options != AttentionOptions(options.scale) or sinks is not None:
        raise Decline("latent attention has no window, chunks, softcap or sinks")
    check_latent(q, latent, key, expansion, end)
    heads, rank, dtype = value(q).shape[2], value(expansion).shape[1], value(q).dtype
    site = LatentSite(heads, rank, value(key).shape[-1], dtype, dtype, options)
    cache, step = add_cache(job, site)
    return edit.call(paged_mla_attention, q, latent, key, expansion, cache, step, options.scale)
