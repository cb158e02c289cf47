"""`autodeploy serve`."""

import os
import threading
from pathlib import Path
from typing import Annotated, Any

import typer

from autodeploy.cli.options import Assignments, Files, Model, deploy
from autodeploy.config.reader import read_settings
from autodeploy.errors import ConfigError
from autodeploy.server.settings import Settings

KEY_VARIABLE = "AUTODEPLOY_API_KEY"
CLOSING_SECONDS = 10


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = Settings.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    name: Annotated[
        str | None, typer.Option(help="The model's name for clients.", show_default="MODEL")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(help=f"Require this key, or that in {KEY_VARIABLE}.")
    ] = None,
    response_template: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="YAML or JSON: how to find tool calls in an answer."),
    ] = None,
    max_body_bytes: Annotated[
        int, typer.Option(min=1, help="The largest request.")
    ] = Settings.max_body_bytes,
    max_n: Annotated[int, typer.Option(min=1, help="The largest n.")] = Settings.max_n,
    max_prompts: Annotated[
        int, typer.Option(min=1, help="The most prompts in a request.")
    ] = Settings.max_prompts,
    max_queue: Annotated[
        int, typer.Option(min=1, help="The most completions running or waiting.")
    ] = Settings.max_queue,
    stall_seconds: Annotated[
        float, typer.Option(min=0, help="/health fails once a step has taken this long.")
    ] = Settings.stall_seconds,
    shutdown_seconds: Annotated[
        float, typer.Option(min=0, max=1e6, help="How long requests may run after SIGTERM.")
    ] = Settings.shutdown_seconds,
    config: Files = None,
    assignments: Assignments = None,
) -> None:
    """Serve an OpenAI-compatible API."""
    try:
        from autodeploy.server.run import Server, bind
    except ModuleNotFoundError as error:
        raise ConfigError(f'serving needs {error.name}: pip install ".[serve]"') from None
    settings = Settings(
        name or model, host, _api_key(api_key), _response_template(response_template),
        max_body_bytes, max_n, max_prompts, max_queue, stall_seconds, shutdown_seconds,
    )  # fmt: skip
    with bind(host, port) as listener, deploy(model, config, assignments) as llm:
        server = Server(llm, settings)
        try:
            server.run([listener])
        finally:  # closing waits for the engine's step, which may never end
            timer = threading.Timer(CLOSING_SECONDS, os._exit, [1])
            timer.daemon = True
            timer.start()


def _api_key(flag: str | None) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if flag is None else flag
    if key is not None and not key.strip():
        raise ConfigError(f"the API key is empty; to need none, omit --api-key and {KEY_VARIABLE}")
    return key and key.strip()


def _response_template(path: Path | None) -> dict[str, Any] | None:
    if path is None:
        return None
    from transformers.utils.chat_parsing import ResponseParser

    template = read_settings(path)
    try:
        ResponseParser(template, prefix="")
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{path} is not a response template: {error}") from None
    return template
