"""The graph's inputs `step`, `caches` and, if it has recurrent or sparse layers, `states`.

`meta["attention_sites"]` describes the caches, and `meta["state_sites"]` the states.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from autodeploy.custom_ops.backends.planner import Site
from autodeploy.custom_ops.registry import Arguments
from autodeploy.custom_ops.step import StateSite
from autodeploy.graph.nodes import fake_arguments, value
from autodeploy.transforms import Job

INPUTS = ("step", "caches", "states")  # they follow those of export


def stateful_input(job: Job, name: str) -> Node:
    """The node of one of INPUTS. Every graph that has any has the first two."""
    graph = job.module.graph
    job.module.meta.setdefault("attention_sites", [])
    present = {node.target: node for node in graph.find_nodes(op="placeholder")}
    for wanted in (*INPUTS[:2], name):
        if wanted not in present:
            with graph.inserting_after(list(present.values())[-1]):
                present[wanted] = graph.placeholder(wanted)
            present[wanted].meta["val"] = None if wanted == "step" else []
    return present[name]


def add_cache(job: Job, site: Site) -> tuple[Node, Node]:
    """Give `site` a cache, and return the nodes of that cache and of the step."""
    shape = site.page_shape(job.config.kv_cache_config.tokens_per_block)
    cache = _append(job, "caches", shape, site.cache_dtype)
    job.module.meta["attention_sites"].append(site)
    return cache, stateful_input(job, "step")


def add_states(job: Job, op: Any, describe: Callable[[Arguments], StateSite]) -> None:
    """Give each call of `op` a state of its own, and the step."""
    for node in job.calls_of(op):
        with job.site(node) as edit:
            site = describe(fake_arguments(node))
            state, step = (
                _append(job, "states", site.shape, site.dtype),
                stateful_input(job, "step"),
            )
            job.module.meta.setdefault("state_sites", []).append(site)
            edit.replace(node, edit.amend(node, state=state, step=step))


def _append(job: Job, name: str, shape: tuple[int, ...], dtype: Any) -> Node:
    ids, tensors = job.module.graph.find_nodes(op="placeholder")[0], stateful_input(job, name)
    value(tensors).append(value(ids).new_empty(1, *shape, dtype=dtype))
    return job.edit.call(operator.getitem, tensors, len(value(tensors)) - 1)
