"""Requests as an asyncio task sees them."""

import asyncio
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Self
from weakref import WeakKeyDictionary

from autodeploy.outputs import RequestOutput
from autodeploy.runtime.completion import Event, is_last
from autodeploy.runtime.engine import Engine
from autodeploy.runtime.requests import Request, completions_of

Numbered = tuple[int, Event]


class Generation:
    """Checked requests. Entering it submits them, and leaving cancels what has not finished.

    Its completions are numbered from 0, prompt by prompt.
    """

    def __init__(self, engine: Engine, requests: list[Request]) -> None:
        self._engine, self._requests = engine, requests
        self._completions = completions_of(requests)
        self.prompt_tokens = sum(len(request.token_ids) for request in requests)
        self.unfinished = len(self._completions)
        self._unscored = {
            number
            for number, completion in enumerate(self._completions)
            if completion.sequence.sampling.prompt_logprobs is not None
        }

    def __enter__(self) -> Self:
        self._inbox = _Inbox()
        for number, completion in enumerate(self._completions):
            completion.deliver = partial(self._inbox.put, number)
        self._engine.submit(self._completions)
        return self

    def __exit__(self, *exception: object) -> None:
        if self.unfinished:
            self._engine.cancel(self._completions)

    async def take(self, pause: float = 0.0) -> list[Numbered]:
        """All pieces and errors that have not been taken yet, waiting for one if need be.

        Pieces first pile up for `pause` seconds, or until a completion ends.
        """
        events = await self._inbox.take(pause)
        while self._unscored:  # so that `results` has every prompt's logprobs from now on
            self._unscored.difference_update(number for number, _ in events)
            if self._unscored:
                events += await self._inbox.take(pause)
        self.unfinished -= sum([is_last(event) for _, event in events])
        return events

    def results(self) -> list[RequestOutput]:
        """What is known of each prompt. A stream's `outputs` hold only their last piece."""
        return [request.result() for request in self._requests]


class _Bell:
    """Wakes an event loop once for all the tasks that a step has news for."""

    def __init__(self) -> None:
        self._due: deque[_Inbox] = deque()
        self._rung = False

    def ring(self, loop: asyncio.AbstractEventLoop, inbox: "_Inbox") -> None:
        self._due.append(inbox)
        if not self._rung:
            self._rung = True
            with suppress(RuntimeError):  # the loop has closed, and nobody is listening
                loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._rung = False
        while self._due:
            self._due.popleft().wake()


_BELLS: WeakKeyDictionary[asyncio.AbstractEventLoop, _Bell] = WeakKeyDictionary()


class _Inbox:
    """The engine's thread puts, and one task takes. While that task is busy, nothing is woken."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._bell = _BELLS.setdefault(self._loop, _Bell())
        self._events: deque[Numbered] = deque()
        self._sleep: asyncio.Future[None] | None = None
        self._awaited = self._ended = False

    def put(self, number: int, event: Event) -> None:
        self._events.append((number, event))
        if is_last(event):
            self._ended = True
        elif not self._awaited:
            return
        self._awaited = False
        self._bell.ring(self._loop, self)

    def wake(self) -> None:
        if self._sleep is not None and not self._sleep.done():
            self._sleep.set_result(None)

    async def take(self, pause: float) -> list[Numbered]:
        if pause and not self._ended:
            timer, self._sleep = self._loop.call_later(pause, self.wake), self._loop.create_future()
            await self._sleep
            timer.cancel()
        while True:
            self._awaited = True  # before looking, or an event put in between would wake nobody
            if self._events:
                self._awaited = self._ended = False
                return [self._events.popleft() for _ in range(len(self._events))]
            self._sleep = self._loop.create_future()
            await self._sleep
