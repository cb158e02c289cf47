"""One generation request, from its body to the last byte of its answer.

A write costs far more than a token, so a stream sends all that has piled up in one.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from fastapi import Request, Response
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from autodeploy import AutoDeployError, CompletionOutput
from autodeploy.server.answer import Answer
from autodeploy.server.errors import error_response, status_and_body
from autodeploy.server.protocol import GenerationBody
from autodeploy.server.service import CLIENT_LEFT, Service

logger = logging.getLogger("autodeploy")

SMALL_BODY = 1 << 11  # bytes, which take under a millisecond to tokenize
WHOLE_PAUSE = 0.05  # seconds between looks at an answer that is not streamed
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


class Exchange(Response):
    """Nothing is sent before the first token, so an error until then has its proper status."""

    def __init__(
        self, service: Service, kind: type[GenerationBody], answer: Callable[[Service, Any], Answer]
    ) -> None:
        super().__init__()
        self._service, self._kind, self._make_answer = service, kind, answer
        self._answer: Answer | None = None
        self._streaming = False
        self._arrived = self._first_token = self._last_token = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, status = send, 500
        try:
            body = await self._service.read(Request(scope, receive))
            status = await self._respond_unless_interrupted(body, receive)
        except (AutoDeployError, HTTPException) as error:
            if self._streaming:
                status, payload = status_and_body(error)
                await self._write([payload], last=True)
            else:
                response = error_response(error)
                status = response.status_code
                await response(scope, receive, send)
        finally:
            self._record(status)

    async def _respond_unless_interrupted(self, body: bytes, receive: Receive) -> int:
        # Once the body has been read, the only message left to receive is the disconnection.
        waits = self._respond(body), receive(), self._service.out_of_time.wait()
        responding, leaving, _ = tasks = [asyncio.ensure_future(wait) for wait in waits]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if responding in done:
            responding.result()
            return 200
        if leaving in done:
            return CLIENT_LEFT
        raise HTTPException(503, "the server shut down before the answer was finished")

    async def _respond(self, body: bytes) -> None:
        self._answer = answer = await self._prepare(body)
        with self._service.places(len(answer.choices)), answer.generation as generation:
            events = _pieces(await generation.take())
            self._first_token = time.monotonic()
            if answer.slow_to_begin:
                await asyncio.to_thread(answer.begin)
            while True:
                self._last_token = time.monotonic()
                for number, event in events:
                    answer.add(number, event)
                if answer.streams:
                    grown = dict.fromkeys(number for number, _ in events)
                    chunks = [chunk for number in grown for chunk in answer.chunks(number)]
                    last = not generation.unfinished
                    await self._write(chunks + answer.closing_chunks() if last else chunks, last)
                if not generation.unfinished:
                    break
                pause = self._service.llm.stream_pause() if answer.streams else WHOLE_PAUSE
                events = _pieces(await generation.take(pause))
        if not answer.streams:
            whole = Response(to_json(answer.whole()), media_type="application/json")
            await self._start(whole.raw_headers)
            await self._send({"type": "http.response.body", "body": whole.body})

    async def _prepare(self, raw: bytes) -> Answer:
        """A short, plain request takes less time than handing it to a thread would."""
        service, kind = self._service, self._kind
        if len(raw) <= SMALL_BODY and (body := service.parse(kind, raw)).is_plain:
            return self._make_answer(service, body)
        return await service.in_thread(self._make_answer, kind, raw)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, chunks: list[dict[str, Any]], last: bool) -> None:
        if not self._streaming:
            await self._start(STREAM_HEADERS)
            self._streaming = True
        # In ASCII, since some clients also split lines at characters such as U+2028.
        lines = [to_json(chunk, ensure_ascii=True) for chunk in chunks] + [b"[DONE]"] * last
        body = b"".join([b"data: %b\n\n" % line for line in lines])
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    def _record(self, status: int) -> None:
        """The log gets counts only: a prompt, or an error that quotes one, stays out of it."""
        metrics, answer = self._service.metrics, self._answer
        metrics.requests.labels(status).inc()
        if answer is None:
            logger.info("a request ended with status %d before it ran", status)
            return
        prompt, new = answer.generation.prompt_tokens, answer.completion_tokens
        seconds = time.monotonic() - self._arrived
        logger.info(
            "%s: status %d, %d + %d tokens, %.3f s", answer.id, status, prompt, new, seconds
        )
        if status == 200 or new:
            metrics.prompt_tokens.inc(prompt)
            metrics.completion_tokens.inc(new)
            metrics.first_token.observe(self._first_token - self._arrived)
        if status == 200:
            metrics.duration.observe(self._last_token - self._arrived)
            if (steps := new / len(answer.choices) - 1) > 0:
                metrics.per_token.observe((self._last_token - self._first_token) / steps)


def _pieces(events: list[tuple[int, Any]]) -> list[tuple[int, CompletionOutput]]:
    """One completion's failure is the whole request's."""
    for _, event in events:
        if isinstance(event, AutoDeployError):
            raise event
    return events
