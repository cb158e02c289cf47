"""The graph's inputs `step` and `caches`, which `meta["attention_sites"]` describes."""

import operator

from torch.fx import Node

from autodeploy.custom_ops.backends.planner import Site
from autodeploy.graph.nodes import value
from autodeploy.transforms import Job


def add_cache(job: Job, site: Site) -> tuple[Node, Node]:
    """Give `site` a cache, and return the nodes of that cache and of the step."""
    graph, sites = job.module.graph, job.module.meta.setdefault("attention_sites", [])
    if not sites:
        for name, example in (("step", None), ("caches", [])):
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                graph.placeholder(name).meta["val"] = example
    ids, *_, step, caches = graph.find_nodes(op="placeholder")
    shape = site.page_shape(job.config.kv_cache_config.tokens_per_block)
    value(caches).append(value(ids).new_empty(1, *shape, dtype=site.cache_dtype))
    sites.append(site)
    return job.edit.call(operator.getitem, caches, len(sites) - 1), step
