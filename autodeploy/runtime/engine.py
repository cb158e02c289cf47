"""The engine's loop, in a thread of its own.

Callers only exchange messages with it, so Ctrl-C or an abandoned stream can never interrupt a
step halfway. On a GPU it launches step n + 1 before it reads step n's tokens.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from autodeploy.errors import AutoDeployError, RequestError
from autodeploy.runtime.completion import Completion
from autodeploy.runtime.runner import Runner
from autodeploy.runtime.sampler import Sampler, Samples
from autodeploy.runtime.scheduler import Scheduler
from autodeploy.runtime.sequence import Sequence, Work
from autodeploy.runtime.transfer import on_device

logger = logging.getLogger("autodeploy")

NON_FINITE = (
    "the model's logits for this request are not finite; with dtype float16 that usually means "
    "an overflow, so use bfloat16"
)


class Stats(NamedTuple):
    running: int
    waiting: int
    free_pages: int
    total_pages: int
    reused_tokens: int  # prompt tokens served from the prefix cache, since the start
    preemptions: int


class Health(NamedTuple):
    failure: AutoDeployError | None  # why the loop has ended, if it has
    step_seconds: float  # how long the current step has run; 0 between steps


class Launched(NamedTuple):
    batch: list[Work]
    samples: Samples


class Engine:
    """`submit`, `cancel`, `stats`, `health` and `close` serve any thread; the rest, its own."""

    def __init__(
        self, scheduler: Scheduler, runner: Runner, sampler: Sampler, device: torch.device
    ) -> None:
        self.scheduler, self.runner, self._sampler, self.device = scheduler, runner, sampler, device
        self.overlaps = device.type == "cuda"
        self._open: dict[Sequence, Completion] = {}
        self._in_flight: Launched | None = None
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._closing, self._closed = threading.Lock(), False
        self._failure: AutoDeployError | None = None
        self._step_began: float | None = None
        self._thread = threading.Thread(target=self._serve, name="autodeploy-engine", daemon=True)
        self._thread.start()

    def submit(self, completions: list[Completion]) -> None:
        with self._closing:  # nothing may be queued behind the order to stop
            if self._closed or not self._thread.is_alive():  # a forked child has no such thread
                closed = "the model has been closed, or belongs to another process"
                raise AutoDeployError(self._failure or closed)
            self._commands.put(lambda: self.add(completions))

    def cancel(self, completions: list[Completion]) -> None:
        """Drop those that are still open, before the next step."""
        self._commands.put(lambda: self.drop(completions))

    def stats(self) -> Stats:
        scheduler, pool = self.scheduler, self.scheduler.pool
        counts = len(scheduler.running), len(scheduler.waiting), pool.free, pool.size
        return Stats(*counts, scheduler.reused_tokens, scheduler.preemptions)

    def health(self) -> Health:
        began = self._step_began
        return Health(self._failure, 0.0 if began is None else time.monotonic() - began)

    def close(self) -> None:
        with self._closing:
            self._closed = True
            self._commands.put(None)
        if threading.current_thread() is not self._thread:  # the garbage collector runs anywhere
            self._thread.join()

    @property
    def idle(self) -> bool:
        return not self._open and self._in_flight is None

    def add(self, completions: list[Completion]) -> None:
        self._open |= {completion.sequence: completion for completion in completions}
        for completion in completions:
            self.scheduler.add(completion.sequence)

    def drop(self, completions: list[Completion]) -> None:
        for completion in completions:
            if completion.sequence in self._open:
                self._finish(completion.sequence)

    def step(self) -> None:
        launched = self._launch()
        if self.overlaps:
            launched, self._in_flight = self._in_flight, launched
        if launched is not None:
            self._collect(*launched)

    def _serve(self) -> None:
        try:
            with torch.inference_mode(), on_device(self.device):
                while self._obey():
                    self._try_step()
            self._end(AutoDeployError("the model was closed"))
        except BaseException as error:
            logger.exception("the engine has died")
            self._end(AutoDeployError(f"the engine has died: {error!r}"))

    def _try_step(self) -> None:
        self._step_began = time.monotonic()
        try:
            self.step()
        except Exception as error:
            logger.debug("a step failed", exc_info=True)
            self._in_flight = None
            failure = AutoDeployError(f"the engine failed to run a step: {error!r}")
            failure.__cause__ = error
            self._fail(self._open, failure)
            if self.device.type == "cuda":
                torch.cuda.current_stream().synchronize()  # raises again if the device is lost
        self._step_began = None

    def _end(self, failure: AutoDeployError) -> None:
        """Answer every caller, trusting nothing of the scheduler's state."""
        with self._closing:
            self._closed, self._failure = True, failure
        while not self._commands.empty():
            if command := self._commands.get():
                with suppress(Exception):
                    command()
        self._in_flight = self._step_began = None
        while self._open:
            self._open.popitem()[1].deliver(failure)

    def _obey(self) -> bool:
        """Run the queued commands, waiting for one if idle. Returns whether to go on."""
        while not self._commands.empty() or self.idle:
            if (command := self._commands.get()) is None:
                return False
            command()
        return True

    def _launch(self) -> Launched | None:
        if not (batch := self.scheduler.schedule()):
            return None
        samples = self._sampler.sample(self.runner.run(batch), batch, self._token_in_flight)
        for row, work in enumerate(batch):
            if work.samples:
                work.sequence.in_flight += 1
                work.sequence.in_flight_row = row
        self.scheduler.publish(batch)
        return Launched(batch, samples)

    def _token_in_flight(self, row: int) -> int:
        assert self._in_flight is not None
        self._in_flight.samples.wait()
        return int(self._in_flight.samples.picks[row, 0])

    def _collect(self, batch: list[Work], samples: Samples) -> None:
        samples.wait()
        scored = range(0)
        for row, (token, finite) in enumerate(samples.picks.tolist()):
            work = batch[row]
            if work.scored:
                scored = range(scored.stop, scored.stop + len(work.scored))
            if (completion := self._open.get(work.sequence)) is None:
                continue  # it ended while this step was in flight
            if work.scored and samples.prompt_scores is not None:
                completion.add_prompt_scores(samples.prompt_scores, scored)
                finite &= not np.isnan(samples.prompt_scores.logprobs[scored]).any()
            if not finite:
                grammar = work.sequence.grammar  # one that has failed allows no token
                cause = (grammar and grammar.failure) or NON_FINITE
                self._fail([work.sequence], RequestError(cause))
            elif work.samples:
                work.sequence.in_flight -= 1
                if completion.add_token(token, samples.scores, row):
                    self._finish(work.sequence)
                completion.flush()

    def _finish(self, sequence: Sequence) -> Completion:
        self.scheduler.remove(sequence)
        return self._open.pop(sequence)

    def _fail(self, sequences: Iterable[Sequence], error: AutoDeployError) -> None:
        for sequence in list(sequences):
            self.scheduler.pool.withdraw(sequence.pages)  # what they hold is suspect
            self._finish(sequence).deliver(error)
