"""What the stateful ops know about one step: which tokens belong together, and their pages."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class StepShape(NamedTuple):
    """A step's sizes, padding included. Steps of one shape can share a CUDA graph."""

    tokens: int
    sequences: int
    decodes: int  # the sequences with one token are all among the first `decodes`
    prefills: int  # at most this many sequences have several tokens
    prompt_rows: int = 0  # rows of logits beyond each sequence's last, for prompt logprobs
    padded: bool = False  # whether tokens may follow the last sequence's


class Paging[Array: (Tensor, np.ndarray)](NamedTuple):
    """Where each sequence's tokens are, in the step and in the cache. All int64.

    Padding tokens and sequences use a scratch page. A padding sequence has one token or none.
    """

    cache_slots: Array  # [tokens] page * tokens_per_block + offset
    query_starts: Array  # [sequences + 1] each sequence's first token in the step
    lengths: Array  # [sequences] cached tokens, this step's included
    page_starts: Array  # [sequences + 1] each sequence's first entry in `pages`
    pages: Array  # the block tables, end to end. Entries that a window has passed are scratch


@dataclass
class Step:
    shape: StepShape
    host: Paging[np.ndarray]
    device: Paging[Tensor]  # at the same addresses for every step of one shape
    plan: Any = None  # written by the attention backend's planner, read only by its ops
    side_stream: Any = None  # on a GPU, the deployed model's second CUDA stream
    # In a model with states: the page size, and each sequence's slot. Padding has a spare one.
    tokens_per_block: int = 0
    host_slots: np.ndarray | None = None
    slots: Tensor | None = None
    long: Tensor | None = None  # where RoPE depends on the length, what `is_long` gives
    others: tuple["Step", ...] = ()  # the same step through each block table after the first

    def through(self, table: int) -> "Step":
        return self.others[table - 1] if table else self

    def sequences(self) -> Iterator[tuple[slice, Tensor, int]]:
        """Each sequence's tokens in the step, its pages and its length."""
        query_starts, page_starts = self.host.query_starts.tolist(), self.host.page_starts.tolist()
        for index, length in enumerate(self.host.lengths.tolist()):
            pages = self.device.pages[page_starts[index] : page_starts[index + 1]]
            yield slice(query_starts[index], query_starts[index + 1]), pages, length


class StateSite(NamedTuple):
    """What an op keeps for each request, or for each cached token."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    per_token: bool = False  # then it has a row for each of `Paging.cache_slots`

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def carried(
    site: StateSite, x: Tensor, state: Tensor | None, step: Step | None
) -> Iterator[tuple[slice, Tensor]]:
    """Each sequence's tokens in `x` [1, tokens, ...], and its state so far, to update in place."""
    if state is None or step is None:
        yield slice(0, x.shape[1]), x.new_zeros(site.shape, dtype=site.dtype)
        return
    assert step.host_slots is not None
    for (tokens, _, length), slot in zip(step.sequences(), step.host_slots.tolist(), strict=True):
        if (count := tokens.stop - tokens.start) > 0:
            yield tokens, state[slot] if length > count else state[slot].zero_()


def starts(counts: np.ndarray) -> np.ndarray:
    """Where runs of these lengths begin when laid end to end, and then their total."""
    result = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=result[1:])
    return result


def ramps(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`arange(first, first + count)` for each pair, end to end."""
    offsets = starts(counts)
    return np.arange(offsets[-1]) + (firsts - offsets[:-1]).repeat(counts)
