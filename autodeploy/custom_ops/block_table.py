"""Which caches share a block table, and which of a sequence's pages that table keeps."""

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from autodeploy.custom_ops.backends.planner import Site


class BlockTable(NamedTuple):
    """All tables draw on one pool: a page is the same row of each of the pool's tensors."""

    caches: tuple[int, ...] = ()
    window: int | None = None
    chunk: int | None = None
    packed: int = 1  # how many of its caches fit in one tensor, if they are smaller than others'

    @property
    def width(self) -> int:
        """The tensors that its caches take."""
        return -(-len(self.caches) // self.packed)

    @property
    def reach(self) -> int | None:
        """The most tokens that a query sees, if it does not see all."""
        return self.window or self.chunk

    def first_block(self, block: int, size: int) -> int:
        """The earliest block that the queries from `block` on see. Blocks have `size` tokens."""
        start = block * size
        if self.window is not None:
            return max(0, start - self.window + 1) // size
        return 0 if self.chunk is None else (start - start % self.chunk) // size

    def span(self, step_tokens: int, size: int) -> int | None:
        """The most pages that a sequence holds if it takes `step_tokens` a step, or None: all."""
        if self.reach is None:
            return None
        return -(-(self.reach - 1) // size) + -(-(size - 1 + step_tokens) // size)


def tables_of(meta: Mapping[str, Any]) -> list[BlockTable]:
    """A graph's tables. Unless a pass says otherwise, there is one, which keeps every page."""
    return meta.get("block_tables") or [BlockTable(tuple(range(len(meta["attention_sites"]))))]


def token_bytes(site: Site) -> int:
    return math.prod(site.page_shape(1)) * site.cache_dtype.itemsize


def page_sites(meta: Mapping[str, Any]) -> list[Site]:
    """For each tensor of the pool, a site whose cache has its shape."""
    sites, tables = meta["attention_sites"], tables_of(meta)
    if len(tables) == 1:
        return sites
    return [max(sites, key=token_bytes)] * max(table.width for table in tables)


def most_blocks(spans: Sequence[int | None], pages: int, limit: int) -> int:
    """The blocks of the longest sequence, up to `limit`, that fits in `pages`."""
    return bisect.bisect(range(1, limit + 1), pages, key=lambda blocks: most_pages(spans, blocks))


def most_pages(spans: Iterable[int | None], blocks: int) -> int:
    """What a sequence of `blocks` blocks holds at once, in tables with these spans."""
    return sum(min(blocks, span or blocks) for span in spans)
