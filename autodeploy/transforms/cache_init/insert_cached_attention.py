import operator

from autodeploy.custom_ops import attention, paged_attention
from autodeploy.custom_ops.paged_attention import AttentionSite
from autodeploy.graph.nodes import arguments, value
from autodeploy.transforms import Job, Stage, register_pass


@register_pass(Stage.CACHE_INIT, required=True)
def insert_cached_attention(job: Job) -> None:
    """Give each attention site a paged cache, so that the graph can serve packed requests.

    attention(q, k, v)  ->  paged_attention(q, k, v, caches[i], step)

    The graph gains the inputs `step` and `caches`; `meta["attention_sites"]` describes the caches.
    """
    graph = job.module.graph
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        caches, step = graph.placeholder("caches"), graph.placeholder("step")
    step.meta["val"], caches.meta["val"] = None, []
    sites = job.module.meta["attention_sites"] = []
    for index, node in enumerate(job.calls_of(attention)):
        args = arguments(node)
        q, k = value(args["q"]), value(args["k"])
        site = AttentionSite(q.shape[2], k.shape[2], k.shape[3], k.dtype, args["options"])
        page_shape = site.page_shape(job.config.kv_cache_config.tokens_per_block)
        sites.append(site)
        value(caches).append(k.new_empty(1, *page_shape))
        cache = job.edit.at(node).call(operator.getitem, caches, index)
        job.edit.replace(node, job.edit.call(paged_attention, cache=cache, step=step, **args))
        job.report.matches += 1
