"""The routes."""

import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from autodeploy import AutoDeployError, RequestError
from autodeploy.server.access import check_access
from autodeploy.server.chat import ChatAnswer
from autodeploy.server.completions import TextAnswer
from autodeploy.server.conversation import render
from autodeploy.server.errors import error_response
from autodeploy.server.exchange import Exchange
from autodeploy.server.protocol import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from autodeploy.server.service import Service


def create_app(service: Service) -> FastAPI:
    llm, settings = service.llm, service.settings
    card = {
        "id": settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "autodeploy",
        "max_model_len": llm.max_seq_len,
    }

    async def guard(request: Request) -> None:
        check_access(settings, request.headers)

    async def on_error(request: Request, error: Exception) -> Response:
        return error_response(error)

    app = FastAPI(
        openapi_url=None, exception_handlers={AutoDeployError: on_error, HTTPException: on_error}
    )
    guarded = APIRouter(dependencies=[Depends(guard)])

    @app.get("/health")
    async def health() -> Response:
        failure, step_seconds = llm.health
        if failure is not None:
            raise HTTPException(503, "the engine has stopped")
        if step_seconds > settings.stall_seconds:
            raise HTTPException(503, f"the engine has been in one step for {step_seconds:.0f} s")
        return _json({"status": "ok"})

    @guarded.post("/v1/completions")
    async def completions() -> Response:
        return Exchange(service, CompletionBody, TextAnswer)

    @guarded.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return Exchange(service, ChatBody, ChatAnswer)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_name(name)
        return _json(card)

    @guarded.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await service.in_thread(_tokenize, TokenizeBody, await service.read(request))

    @guarded.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await service.in_thread(_detokenize, DetokenizeBody, await service.read(request))

    @guarded.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        if llm.tokenizer is None:
            raise HTTPException(404, "this model has no tokenizer")
        names = "bos_token", "eos_token", "pad_token", "chat_template"
        return _json({name: getattr(llm.tokenizer, name) for name in names})

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(guarded)
    return app


def _tokenize(service: Service, body: TokenizeBody) -> Response:
    llm = service.llm
    if (body.prompt is None) == (not body.messages):
        raise RequestError("give either `prompt` or `messages`")
    if body.prompt is None:
        tokens = llm.tokenize(render(service, body, body.tools), add_special_tokens=False)
    else:
        tokens = llm.tokenize(body.prompt, body.add_special_tokens)
    return _json({"tokens": tokens, "count": len(tokens), "max_model_len": llm.max_seq_len})


def _detokenize(service: Service, body: DetokenizeBody) -> Response:
    return _json({"prompt": service.llm.detokenize(body.tokens)})


def _json(payload: dict[str, Any]) -> Response:
    return Response(to_json(payload), media_type="application/json")
