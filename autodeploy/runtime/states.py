"""What only some models need of a step. Its device memory keeps one address, for CUDA graphs."""

import numpy as np
import torch

from autodeploy.custom_ops.is_long import LongAfter
from autodeploy.custom_ops.step import StateSite, Step
from autodeploy.runtime.sequence import Work
from autodeploy.runtime.transfer import upload_into


class States:
    """A slot for each running request or a row for each token of a page, and spares for padding.

    A slot is never cleared: ops ignore what it holds when a sequence starts at position 0.
    """

    def __init__(
        self,
        sites: list[StateSite],
        slots: int,
        device: torch.device,
        pages: int = 0,
        tokens_per_block: int = 0,
    ) -> None:
        rows = ((pages + 1) * tokens_per_block if site.per_token else slots + 1 for site in sites)
        self.tensors = [
            torch.empty(count, *site.shape, dtype=site.dtype, device=device)
            for count, site in zip(rows, sites, strict=True)
        ]
        self._tokens_per_block = tokens_per_block
        self._slots = torch.zeros(slots, dtype=torch.int64, device=device)

    def stage(self, batch: list[Work], step: Step) -> None:
        padding = [len(self._slots)] * (step.shape.sequences - len(batch))
        step.host_slots = np.array([work.sequence.slot for work in batch] + padding)
        step.tokens_per_block = self._tokens_per_block
        step.slots = upload_into(self._slots, step.host_slots)


class LongRequests:
    """Computes `is_long` for a step's tokens."""

    def __init__(self, long_after: LongAfter, tokens: int, device: torch.device) -> None:
        self._threshold, self._dynamic = long_after
        self._marks = torch.zeros(tokens, dtype=torch.int64, device=device)

    def stage(self, batch: list[Work], step: Step) -> None:
        marks = np.zeros(step.shape.tokens, np.int64)
        for work, at in zip(batch, step.host.query_starts.tolist(), strict=False):
            own = marks[at : at + work.end - work.start]
            if self._dynamic:
                lengths = np.arange(work.start + 1, work.end + 1).clip(work.sequence.prompt_length)
                own[:] = (lengths - self._threshold).clip(0)
            else:
                own[:] = work.sequence.length > self._threshold
        step.long = upload_into(self._marks, marks)
