import torch
from torch.fx import Node

from autodeploy.custom_ops import attention, paged_attention
from autodeploy.custom_ops.paged_attention import AttentionSite
from autodeploy.graph.nodes import arguments, value
from autodeploy.transforms import Job, Stage, register_pass
from autodeploy.transforms.cache_init.caches import add_cache

aten = torch.ops.aten


@register_pass(Stage.CACHE_INIT, required=True)
def insert_cached_attention(job: Job) -> None:
    """Give each attention site a paged cache, so that the graph can serve packed requests.

    attention(q, k, v)  ->  paged_attention(q, k, v, caches[i], step)

    K and V share a page, so the narrower of them is padded with zeros. Sites that attend to the
    same K and V share a cache, which each of them writes.
    """
    edit, caches = job.edit, {}
    for node in job.calls_of(attention):
        args = arguments(edit.at(node).anchor)
        width = max(value(args[name]).shape[-1] for name in "kv")
        q, k, v = (_widen(job, args[name], width) for name in "qkv")
        heads, kv_heads, dtype = value(q).shape[2], value(k).shape[2], value(k).dtype
        site = AttentionSite(heads, kv_heads, width, dtype, dtype, args["options"])
        # A checkpoint's cache scales are for one layer each.
        key = (node,) if job.exported.cache_scales else (args["k"], args["v"], site)
        if key not in caches:
            caches[key] = add_cache(job, site)
        out = edit.call(paged_attention, q, k, v, *caches[key], site.options, args["sinks"])
        if (wanted := value(node).shape[-1]) < width:
            out = edit.call(aten.slice.Tensor, out, -1, 0, wanted, 1)
        edit.replace(node, out)
        job.report.matches += 1


def _widen(job: Job, x: Node, width: int) -> Node:
    missing = width - value(x).shape[-1]
    return job.edit.call(aten.constant_pad_nd.default, x, [0, missing]) if missing else x
