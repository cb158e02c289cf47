"""Scripted requests, stepped through a deployed model's scheduler and runner.

Their tokens are given and not sampled, so that every graph, and transformers, sees the same ones.
"""

import itertools
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy.config import Config
from autodeploy.custom_ops.is_long import LongAfter
from autodeploy.errors import ConfigError
from autodeploy.llm import LLM
from autodeploy.runtime.sequence import Sampling, Sequence, Work

MAX_SCORED = 128


class Request(NamedTuple):
    ids: tuple[int, ...]
    ends: tuple[int, ...]  # it grows to each of these lengths in turn
    arrival: int = 0  # the step before which it is added
    scored: int = 0  # this many rows before the first end give logits as well

    @property
    def positions(self) -> list[int]:
        """Those that give logits."""
        return [
            *range(self.ends[0] - 1 - self.scored, self.ends[0] - 1),
            *(e - 1 for e in self.ends),
        ]


class Script:
    """Writes requests of random tokens that fit the model."""

    def __init__(
        self, vocab_size: int, max_seq_len: int, long_after: LongAfter | None = None
    ) -> None:
        self._long_after = long_after
        self._random, self._vocab_size, self._limit = (
            np.random.default_rng(0),
            vocab_size,
            max_seq_len,
        )

    def request(
        self, *chunks: int, decodes: int = 0, arrival: int = 0, scored: bool = False
    ) -> Request:
        lengths = itertools.accumulate((*chunks, *[1] * decodes))
        limit = self._limit
        if self._long_after is not None:  # one uncached pass has one set of RoPE's frequencies
            threshold, dynamic = self._long_after
            if dynamic or chunks[0] <= threshold:
                limit = min(limit, max(threshold, chunks[0]))
        ends = sorted({min(length, limit) for length in lengths})
        ids = tuple(self._random.integers(self._vocab_size, size=ends[-1]).tolist())
        return Request(ids, tuple(ends), arrival, min(ends[0] - 1, MAX_SCORED) * scored)


def room_for(requests: list[Request], config: Config) -> dict[str, Any]:
    """Settings for a cache that holds just these requests."""
    page = config.kv_cache_config.tokens_per_block
    return {"kv_cache_config": {"max_tokens": sum(len(r.ids) + page for r in requests)}}


class Stepper:
    """Takes the place of an idle engine's loop. Use it in inference mode, on the model's device.

    It outlives `llm.close()`, for interpreters that bring their own weights.
    """

    def __init__(self, llm: LLM) -> None:
        self.runner, self._scheduler = llm.engine.runner, llm.engine.scheduler
        self._memory = llm.memory

    def steps(
        self, requests: list[Request]
    ) -> Generator[tuple[list[Work], Tensor, list[Request]], None, None]:
        """Run each step, and yield its batch, its logits and the request of each of its rows."""
        active: dict[Sequence, Request] = {}
        last_arrival = max(request.arrival for request in requests)
        try:
            for step in itertools.count():
                if not active and step > last_arrival:
                    return
                active |= {self._add(r): r for r in requests if r.arrival == step}
                if batch := self._scheduler.schedule():
                    yield batch, self.runner.run(batch), [active[work.sequence] for work in batch]
                elif active:
                    raise ConfigError(f"the cache has no room for so long a prompt. {self._memory}")
                for sequence, _, end, _, _ in (work for work in batch if work.samples):
                    ids, ends, *_ = active[sequence]
                    if end < len(ids):
                        sequence.tokens.extend(ids[end : ends[ends.index(end) + 1]])
                    else:
                        self._scheduler.remove(sequence)
                        del active[sequence]
        finally:
            for sequence in active:
                self._scheduler.remove(sequence)

    def logits(self, requests: list[Request]) -> Tensor:
        """A row for each of each request's `positions`, in float32 on the CPU."""
        for cache in self.runner.caches:  # an earlier run's entries could stand in for lost writes
            cache.zero_()
        found: dict[Request, dict[int, Tensor]] = {request: {} for request in requests}
        for batch, logits, owners in self.steps(requests):
            works = list(zip(owners, batch, strict=True))
            places = [(request, work.end - 1) for request, work in works]
            places += [(request, position) for request, work in works for position in work.scored]
            rows = logits.to("cpu", torch.float32, copy=True)
            for (request, position), row in zip(places, rows, strict=True):
                found[request][position] = row
        return torch.stack([found[r][position] for r in requests for position in r.positions])

    def _add(self, request: Request) -> Sequence:
        first = request.ends[0]
        sequence = Sequence(np.array(request.ids[:first]), len(request.ids) + 1, Sampling())
        sequence.unscored = range(first - 1 - request.scored, first - 1)
        self._scheduler.add(sequence)
        return sequence
