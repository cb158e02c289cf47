"""Errors in the shape that OpenAI's clients read."""

import logging
from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from autodeploy import AutoDeployError, RequestError

logger = logging.getLogger("autodeploy")


def status_and_body(error: Exception) -> tuple[int, dict[str, Any]]:
    """Clients retry 408, 409, 429 and 5xx, so bad input must be none of them."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestError):
        status, message = 400, str(error)
    elif isinstance(error, AutoDeployError):
        status, message = 500, str(error)
        logger.error("%s", error)
    else:
        raise error
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": None}}


def error_response(error: Exception) -> JSONResponse:
    status, body = status_and_body(error)
    return JSONResponse(body, status, getattr(error, "headers", None))
