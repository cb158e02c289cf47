import torch
from torch.fx import Node
from torch.fx.node import map_arg

from autodeploy.checkpoint.module_names import ModuleNames
from autodeploy.checkpoint.recipes import OnHost, Table
from autodeploy.custom_ops import lookup
from autodeploy.errors import ConfigError
from autodeploy.graph.nodes import origin, recipe
from autodeploy.transforms import Decline, Job, Stage, register_pass


@register_pass(Stage.FUSION, required=True)
def offload_embeddings(job: Job) -> None:
    """Keep the tables that `host_embeddings` names in pinned host memory.

    embedding(table, ids)  ->  lookup(on_host(table), ids)

    The GPU reads the rows that it needs from there, inside CUDA graphs too.
    """
    sites = [*job.calls_of(torch.ops.aten.embedding.default), *job.calls_of(lookup)]
    tables = {site: origin(site).module for site in sites if _is_stored(site)}
    chosen: dict[Node, None] = {}
    for entry in job.config.host_embeddings:
        named = ModuleNames([entry])
        if not (found := [site for site, module in tables.items() if module in named]):
            known = ", ".join(dict.fromkeys(tables.values()))
            raise ConfigError(f"host_embeddings: {entry!r} names no table; the model has {known}")
        chosen |= dict.fromkeys(found)
    for site in chosen if job.target.device.type == "cuda" else ():
        with job.site(site) as edit:
            table, ids = site.args[:2]
            if any(not tables.keys() >= n.users.keys() for n in site.all_input_nodes if recipe(n)):
                raise Decline("the table is also a layer's weight, so it stays on the device")
            on_host = map_arg(table, lambda node: edit.weight(OnHost.of(node.meta["recipe"])))
            edit.replace(site, edit.call(lookup, on_host, ids))


def _is_stored(site: Node) -> bool:
    return site.target is lookup or not isinstance(recipe(site.args[0]), Table | None)
