"""A step's inputs and metadata: built with numpy, and sent to the device in one copy."""

from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops.step import Array, Paging, Step, StepShape, ramps, starts
from autodeploy.runtime.sequence import Work


class Inputs(NamedTuple, Generic[Array]):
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
    """

    def __init__(
        self, largest: StepShape, max_pages: int, scratch_page: int, page_size: int,
        device: torch.device,
    ) -> None:  # fmt: skip
        self._scratch_page, self._page_size = scratch_page, page_size
        self._start = 2 * largest.sequences
        size = self._start + self._offsets(largest)[-1] + max_pages
        self.memory = torch.zeros(size, dtype=torch.int64, device=device)
        self.samples = self.memory[: self._start].view(-1, 2)

    def views(self, shape: StepShape) -> tuple[Inputs[Tensor], Paging[Tensor]]:
        return self._split(self.memory[self._start :], shape)

    def stage(self, batch: list[Work], shape: StepShape, device_paging: Paging[Tensor]) -> Step:
        """Send `batch`, padded to `shape`, to the device."""
        padding = shape.sequences - len(batch)
        page_counts = np.array([-(-w.end // self._page_size) for w in batch] + [1] * padding)
        page_starts = starts(page_counts)
        # Pinned memory from torch's allocator is not handed out again while a copy reads it.
        staging = torch.empty(
            self._offsets(shape)[-1] + int(page_starts[-1]),
            dtype=torch.int64,
            pin_memory=self.memory.is_cuda,
        )
        inputs, paging = self._split(staging.numpy(), shape)
        paging.page_starts[:] = page_starts
        self._fill_paging(batch, inputs.positions, paging)
        self._fill_inputs(batch, inputs, paging.query_starts)
        self.memory[self._start : self._start + len(staging)].copy_(staging, non_blocking=True)
        return Step(shape, paging, device_paging)

    def _fill_paging(
        self, batch: list[Work], positions: np.ndarray, paging: Paging[np.ndarray]
    ) -> None:
        size, padding = self._page_size, len(paging.lengths) - len(batch)
        paging.lengths[:] = [work.end for work in batch] + [1] * padding
        firsts = np.array([work.start for work in batch] + [0] * padding)
        paging.query_starts[:] = np.minimum(starts(paging.lengths - firsts), len(positions))
        tables = b"".join([w.sequence.pages[: -(-w.end // size)] for w in batch])
        real_pages = paging.page_starts[len(batch)]
        paging.pages[:real_pages] = np.frombuffer(tables, np.int64)
        paging.pages[real_pages:] = self._scratch_page

        counts, used = paging.query_starts[1:] - paging.query_starts[:-1], paging.query_starts[-1]
        positions[:used], positions[used:] = ramps(firsts, counts), 0
        blocks, offsets = np.divmod(positions[:used], size)
        pages = paging.pages[paging.page_starts[:-1].repeat(counts) + blocks]
        paging.cache_slots[:used] = pages * size + offsets
        paging.cache_slots[used:] = self._scratch_page * size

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

    @staticmethod
    def _sizes(shape: StepShape) -> tuple[int, ...]:
        """The lengths of the fields of `Inputs` and `Paging`, but for `pages`, which comes last."""
        tokens, sequences = shape.tokens, shape.sequences
        inputs = tokens, tokens, tokens, sequences + shape.prompt_rows
        return *inputs, tokens, sequences + 1, sequences, sequences + 1

    def _offsets(self, shape: StepShape) -> list[int]:
        offsets = [0]
        for size in self._sizes(shape):  # 16-byte aligned, or Triton would compile variants
            offsets.append(offsets[-1] + size + size % 2)
        return offsets

    def _split(self, memory: Array, shape: StepShape) -> tuple[Inputs[Array], Paging[Array]]:
        offsets = self._offsets(shape)
        fields = [memory[at : at + n] for at, n in zip(offsets, self._sizes(shape), strict=False)]
        return Inputs(*fields[:4]), Paging(*fields[4:], memory[offsets[-1] :])  # type: ignore[call-arg]
