"""Chunked attention for kernels that only know causal masks."""

import numpy as np

from autodeploy.custom_ops.step import Paging, ramps, starts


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
