"""Who may call: those with the key or, if there is none, any program but a web page."""

import secrets
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from autodeploy.server.settings import Settings

REMEDY = "as a web page could send it; start the server with --api-key to allow it"


def check_access(settings: Settings, headers: Headers) -> None:
    if settings.api_key is not None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(key.strip().encode("latin-1"), settings.api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            message = "the API key is missing or wrong; send `Authorization: Bearer KEY`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
    elif "origin" in headers:  # browsers put it on every POST, even one that needs no preflight
        raise HTTPException(403, f"a request with an Origin header is refused, {REMEDY}")
    # A page that points its own name at this machine may read answers, and its GETs have no Origin.
    elif _is_local(settings.host) and not _is_local(_name(headers.get("host", "localhost"))):
        raise HTTPException(403, f"a request for a Host other than localhost is refused, {REMEDY}")


def _name(authority: str) -> str:
    try:
        name = urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""
    return "localhost" if name == "0.0.0.0" else name


def _is_local(name: str) -> bool:
    try:
        return ip_address(name).is_loopback
    except ValueError:
        return name.rpartition(".")[2] == "localhost"
