"""Block tables for kernels that know no chunks, and may read the pages before a window."""

import numpy as np

from autodeploy.custom_ops.attention import AttentionOptions
from autodeploy.custom_ops.step import Paging, ramps, starts


def visible_pages(
    host: Paging[np.ndarray], options: AttentionOptions, tokens_per_block: int
) -> Paging[np.ndarray]:
    """A table of its own, in which sequences begin at the first page that their queries see."""
    if options.chunk is not None:
        return split_chunks(host, options.chunk, tokens_per_block)
    page_starts = host.page_starts
    if options.window is None:
        pages = host.pages[page_starts[0] : page_starts[-1]]
        return host._replace(page_starts=page_starts - page_starts[0], pages=pages)
    passed = options.first_visible(host.lengths - np.diff(host.query_starts)) // tokens_per_block
    page_counts = np.diff(page_starts) - passed
    return host._replace(
        lengths=host.lengths - passed * tokens_per_block,
        page_starts=starts(page_counts),
        pages=host.pages[ramps(page_starts[:-1] + passed, page_counts)],
    )


def split_chunks(host: Paging[np.ndarray], chunk: int, tokens_per_block: int) -> Paging[np.ndarray]:
    """Make each chunk that holds queries a sequence of its own. Chunks must be whole pages."""
    cached = host.lengths - np.diff(host.query_starts)
    chunk_counts = (host.lengths - 1) // chunk - cached // chunk + 1
    owners = np.repeat(np.arange(len(cached)), chunk_counts)
    first = ramps(cached // chunk, chunk_counts) * chunk
    lengths = np.minimum(host.lengths[owners] - first, chunk)
    query_counts = lengths - np.maximum(cached[owners] - first, 0)
    page_counts = -(-lengths // tokens_per_block)
    pages = host.pages[ramps(host.page_starts[owners] + first // tokens_per_block, page_counts)]
    return Paging(host.cache_slots, starts(query_counts), lengths, starts(page_counts), pages)
