"""A step's inputs and metadata: built with numpy, and sent to the device in one copy."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops.step import Paging, Step, StepShape, ramps, starts
from autodeploy.runtime.sequence import Work


class Inputs[Array: (Tensor, np.ndarray)](NamedTuple):
    token_ids: Array  # [tokens] stale for a token in flight
    token_sources: Array  # [tokens] where in the buffer each id is: above, or among the samples
    positions: Array  # [tokens]
    logit_rows: Array  # [sequences + prompt_rows] each sequence's last token, then those scored


def shape_of(batch: list[Work]) -> StepShape:
    """The shape of `batch` with no padding."""
    counts = [work.end - work.start for work in batch]
    decodes = counts.count(1)
    scored = sum(len(work.scored) for work in batch)
    return StepShape(sum(counts), len(batch), decodes, len(batch) - decodes, scored)


class StepBuffer:
    """One int64 buffer on the device. A shape always has its fields at the same addresses.

    It starts with the last step's samples, so that they feed this step without visiting the host.
    With several block tables, `cache_slots`, `page_starts` and `pages` have a part for each.
    A table's pages are multiplied by its `packed`, which gives rows of its caches.
    """

    def __init__(
        self, largest: StepShape, max_pages: int, scratch_page: int, page_size: int,
        device: torch.device, packed: tuple[int, ...] = (1,),
    ) -> None:  # fmt: skip
        self._scratch_page, self._page_size = scratch_page, page_size
        self._packed, self._tables = packed, len(packed)
        self._start = 2 * largest.sequences
        size = self._start + _layout(largest, self._tables).size + self._tables * max_pages
        self.memory = torch.zeros(size, dtype=torch.int64, device=device)
        self.samples = self.memory[: self._start].view(-1, 2)

    def views(self, shape: StepShape) -> tuple[Inputs[Tensor], list[Paging[Tensor]]]:
        """The inputs, and the paging through each block table."""
        return self._split(self.memory[self._start :], shape)

    def stage(self, batch: list[Work], shape: StepShape, on_device: list[Paging[Tensor]]) -> Step:
        """Send `batch`, padded to `shape`, to the device."""
        padding = shape.sequences - len(batch)
        page_counts = np.array([-(-w.end // self._page_size) for w in batch] + [1] * padding)
        page_starts = starts(page_counts)
        # Pinned memory from torch's allocator is not handed out again while a copy reads it.
        staging = torch.empty(
            _layout(shape, self._tables).size + self._tables * int(page_starts[-1]),
            dtype=torch.int64,
            pin_memory=self.memory.is_cuda,
        )
        inputs, on_host = self._split(staging.numpy(), shape)
        self._fill_paging(batch, inputs.positions, page_starts, on_host)
        self._fill_inputs(batch, inputs, on_host[0].query_starts)
        self.memory[self._start : self._start + len(staging)].copy_(staging, non_blocking=True)
        step, *others = [Step(shape, *pair) for pair in zip(on_host, on_device, strict=True)]
        step.others = tuple(others)
        return step

    def _fill_paging(
        self, batch: list[Work], positions: np.ndarray, page_starts: np.ndarray,
        by_table: list[Paging[np.ndarray]],
    ) -> None:  # fmt: skip
        paging, tables = by_table[0], self._tables
        size, padding = self._page_size, len(paging.lengths) - len(batch)
        paging.lengths[:] = [work.end for work in batch] + [1] * padding
        firsts = np.array([work.start for work in batch] + [0] * padding)
        paging.query_starts[:] = np.minimum(starts(paging.lengths - firsts), len(positions))
        entries = b"".join([w.sequence.pages[: -(-w.end // size) * tables] for w in batch])
        pages, real_pages = paging.pages.reshape(tables, -1), page_starts[len(batch)]
        pages[:, :real_pages] = np.frombuffer(entries, np.int64).reshape(-1, tables).T
        pages[:, real_pages:] = self._scratch_page

        counts, used = paging.query_starts[1:] - paging.query_starts[:-1], paging.query_starts[-1]
        positions[:used], positions[used:] = ramps(firsts, counts), 0
        blocks, offsets = np.divmod(positions[:used], size)
        blocks += page_starts[:-1].repeat(counts)
        for index, (table, packed) in enumerate(zip(by_table, self._packed, strict=True)):
            if packed > 1:
                pages[index] *= packed
            np.add(page_starts, index * pages.shape[1], out=table.page_starts)
            table.cache_slots[:used] = pages[index][blocks] * size + offsets
            table.cache_slots[used:] = self._scratch_page * packed * size

    def _fill_inputs(
        self, batch: list[Work], inputs: Inputs[np.ndarray], query_starts: np.ndarray
    ) -> None:
        inputs.token_ids[:] = 0
        inputs.token_sources[:] = np.arange(self._start, self._start + len(inputs.token_ids))
        row = len(query_starts) - 1
        inputs.logit_rows[:row] = query_starts[1:] - 1
        for (sequence, start, end, _, scored), at in zip(
            batch, query_starts.tolist(), strict=False
        ):
            if start == len(sequence.tokens):
                inputs.token_sources[at] = 2 * sequence.in_flight_row
            else:
                inputs.token_ids[at : at + end - start] = sequence.tokens[start:end]
            if scored:
                first = at + scored.start - start
                inputs.logit_rows[row : row + len(scored)] = np.arange(first, first + len(scored))
                row += len(scored)

    def _split[Array: (Tensor, np.ndarray)](
        self, memory: Array, shape: StepShape
    ) -> tuple[Inputs[Array], list[Paging[Array]]]:
        layout = _layout(shape, self._tables)
        inputs = Inputs(*[memory[field] for field in layout.inputs])
        return inputs, [Paging(*[memory[field] for field in table]) for table in layout.tables]


class Layout(NamedTuple):
    inputs: list[slice]
    tables: list[list[slice]]  # the fields of each one's `Paging`
    size: int  # without `pages`, which comes last


@functools.lru_cache(256)
def _layout(shape: StepShape, tables: int) -> Layout:
    end = 0

    def field(size: int) -> slice:
        nonlocal end
        start, end = end, end + size + size % 2  # 16-byte aligned, or Triton would compile variants
        return slice(start, start + size)

    tokens, sequences = shape.tokens, shape.sequences
    inputs = list(map(field, (tokens, tokens, tokens, sequences + shape.prompt_rows)))
    query_starts, lengths = field(sequences + 1), field(sequences)
    own = [[field(tokens), query_starts, lengths, field(sequences + 1)] for _ in range(tables)]
    return Layout(inputs, [[*fields, slice(end, None)] for fields in own], end)
