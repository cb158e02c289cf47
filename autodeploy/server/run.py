"""Listening, and stopping."""

import asyncio
import gc
import logging
import math
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import uvicorn

from autodeploy import LLM, ConfigError
from autodeploy.server.app import create_app
from autodeploy.server.service import Service
from autodeploy.server.settings import Settings

logger = logging.getLogger("autodeploy")

LAST_WRITES_SECONDS = 1  # after the deadline, for the errors to reach their clients
KEEP_ALIVE_SECONDS = 75  # longer than clients' and proxies' own, so that they close first


def bind(host: str, port: int) -> socket.socket:
    """Take the address before the model loads. Connections are refused until it is served."""
    with _listening(host, port):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


@contextmanager
def _listening(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host}, port {port}: {error}") from None


class Server(uvicorn.Server):
    """Serves until SIGTERM, Ctrl-C or `should_exit`, or until the engine dies."""

    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.service = Service(llm, settings)
        config = uvicorn.Config(
            create_app(self.service),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,  # a query string could hold a prompt
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(settings.shutdown_seconds) + LAST_WRITES_SECONDS,
        )
        super().__init__(config)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """Raises the engine's failure, if that is what ended it."""
        for listener in sockets or ():
            with _listening(*listener.getsockname()[:2]):
                listener.listen()  # another server may have bound it too, and uvloop would not say
        gc.freeze()  # or each full collection would pause every stream to walk the compiler's heap
        try:
            super().run(sockets)
        finally:
            gc.unfreeze()
        if failure := self.service.llm.health.failure:
            raise failure

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            host = f"[{host}]" if ":" in host else host
            logger.info("serving %s at http://%s:%d/v1", self.service.settings.name, host, port)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self.service.llm.health.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self.service.settings.shutdown_seconds
        logger.info("shutting down; open requests have %g s to finish", seconds)
        asyncio.get_running_loop().call_later(seconds, self.service.out_of_time.set)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """As uvicorn's, but the signal is not raised again, so that a clean stop exits with 0."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True
