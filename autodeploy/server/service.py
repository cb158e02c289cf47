"""What the endpoints share: the model, the limits, and the threads that prepare requests."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from autodeploy import LLM, RequestError
from autodeploy.server.logprobs import Speller
from autodeploy.server.metrics import Metrics
from autodeploy.server.protocol import Body
from autodeploy.server.settings import Settings

LARGE_BODY = 1 << 15  # larger ones have threads of their own, so small ones never queue behind them
CLIENT_LEFT = 499  # as nginx logs it


class Service:
    """Its counts belong to the event loop. The rest is only read, from any thread."""

    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.llm, self.settings = llm, settings
        self.metrics, self.speller = Metrics(llm), Speller(llm)
        own_template = getattr(llm.tokenizer, "response_template", None)
        self.response_template: dict[str, Any] | None = settings.response_template or own_template
        fields = self.response_template["fields"] if self.response_template else {}
        self.tool_call_form: dict[str, Any] | None = fields.get("tool_calls")
        self.open_completions = 0
        self.out_of_time = asyncio.Event()  # set when a shutdown's deadline passes
        self._large_bodies = ThreadPoolExecutor(2, "autodeploy-large-body")

    async def read(self, request: Request) -> bytes:
        limit, body = self.settings.max_body_bytes, bytearray()
        too_large = HTTPException(413, f"the body is larger than {limit} bytes")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
        except ClientDisconnect:
            raise HTTPException(CLIENT_LEFT, "the client left") from None
        return bytes(body)

    async def in_thread[AnyBody: Body, Result](
        self, work: Callable[["Service", AnyBody], Result], kind: type[AnyBody], raw: bytes
    ) -> Result:
        """Parsing, templates, tokenizing and schemas would hold up every stream on the loop."""
        threads = self._large_bodies if len(raw) > LARGE_BODY else None
        with self.places(1):
            return await asyncio.get_running_loop().run_in_executor(
                threads, lambda: work(self, self.parse(kind, raw))
            )

    def parse[AnyBody: Body](self, kind: type[AnyBody], raw: bytes) -> AnyBody:
        body = kind.parse(raw)
        if body.model:
            self.check_name(body.model)
        return body

    def check_name(self, name: str) -> None:
        if name != self.settings.name:
            raise HTTPException(404, f"the model here is {self.settings.name!r}, not {name!r:.200}")

    def check_size(self, prompts: int, n: int) -> None:
        for what, count, limit in (
            ("n", n, self.settings.max_n),
            ("the number of prompts", prompts, self.settings.max_prompts),
            ("n times the number of prompts", n * prompts, self.settings.max_queue),
        ):
            if count > limit:
                raise RequestError(f"{what} is {count}, over this server's limit of {limit}")

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Hold places in the queue."""
        if self.open_completions + count > self.settings.max_queue:
            message = f"the queue of {self.settings.max_queue} completions is full; try again"
            raise HTTPException(429, message, {"Retry-After": "1"})
        self.open_completions += count
        try:
            yield
        finally:
            self.open_completions -= count
