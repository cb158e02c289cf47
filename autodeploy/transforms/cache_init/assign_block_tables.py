import math
from collections import defaultdict

from autodeploy.custom_ops import paged_attention
from autodeploy.custom_ops.block_table import BlockTable, token_bytes
from autodeploy.custom_ops.paged_mla_attention import LatentSite
from autodeploy.graph.nodes import arguments
from autodeploy.transforms import Job, Stage, register_pass

MAX_TABLES = 12  # each lengthens a step's metadata
MAX_PADDING = 1.15  # a table with fewer layers than fit leaves part of each page unused


@register_pass(Stage.CACHE_INIT, required=True)
def assign_block_tables(job: Job) -> None:
    """Give windowed and chunked layers block tables that drop the pages they have passed.

    paged_attention(q, k, v, caches[i], step)  ->  paged_attention(..., table=t)

    A table serves layers that see equally far. Each has as many layers as fill a page, so a page
    that one gives back fits any other. They are left in `meta["block_tables"]`.
    """
    meta, nodes = job.module.meta, job.calls_of(paged_attention)
    sites = meta.get("attention_sites", [])
    kinds: dict[tuple[BlockTable, int], list[int]] = defaultdict(list)
    for index, site in enumerate(sites):
        kind = BlockTable((), site.options.window, site.options.chunk)
        kind = kind if (kind.reach or 0) < job.exported.max_seq_len else BlockTable()
        kinds[kind, token_bytes(site)].append(index)
    if not any(kind.reach for kind, _ in kinds):
        return
    if any(site.per_token for site in meta.get("state_sites", ())) or any(
        isinstance(site, LatentSite) for site in sites
    ):
        job.decline(nodes[0], "every page is kept, since sparse or latent layers use them")
        return

    largest = max(nbytes for _, nbytes in kinds)
    if any(largest % nbytes for _, nbytes in kinds):
        job.decline(nodes[0], "every page is kept, since the layers' sizes do not divide")
        return
    groups = [k._replace(caches=tuple(c), packed=largest // n) for (k, n), c in kinds.items()]
    if not (tables := _cut(groups)):
        job.decline(nodes[0], "every page is kept, since the layers do not group evenly")
        return
    meta["block_tables"] = tables
    table_of = {cache: index for index, table in enumerate(tables) for cache in table.caches}
    for node in nodes:
        table = table_of[arguments(node)["cache"].args[1]]
        node.update_kwarg("table", table)
        job.report.matches += tables[table].reach is not None


def _cut(groups: list[BlockTable]) -> list[BlockTable]:
    """Cut the groups into tables of one width: the one that wastes least, or the widest such."""
    exact = sum(len(group.caches) / group.packed for group in groups)
    best, least = [], math.inf
    for width in range(1, max(group.width for group in groups) + 1):
        tables = [
            group._replace(caches=group.caches[at : at + width * group.packed])
            for group in groups
            for at in range(0, len(group.caches), width * group.packed)
        ]
        cost = width * sum(1 if table.reach else 2 for table in tables)  # these keep their pages
        if (
            len(tables) <= MAX_TABLES
            and width * len(tables) <= MAX_PADDING * exact
            and cost <= least
        ):
            best, least = tables, cost
    return best
