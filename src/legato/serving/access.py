"""Who may ask: with a key, whoever has it, and without one, only programs on this machine."""

import hmac
import ipaddress
import re
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from legato.serving.errors import ApiError

#: A browser cannot set a WebSocket's headers, so OpenAI has it give the key as a subprotocol.
_KEY_PROTOCOL = "openai-insecure-api-key."
_OPEN_PATHS = re.compile(r"/|/health|/page/[\w.]+")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::\d*)?")


def is_loopback(host: str) -> bool:
    """A name is never looked up, as its owner could point it here for a while."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Access:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key and api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            if not self._key:
                _require_local(headers)
            elif not _OPEN_PATHS.fullmatch(scope["path"]):
                _require_key(self._key, headers, scope.get("subprotocols", []))
        await self._app(scope, receive, send)


def _require_local(headers: Headers) -> None:
    """Any page in a browser can send to loopback, and by DNS rebinding read the answer too."""
    host, origin = headers.get("host", "").lower(), headers.get("origin")
    parts = _HOST.fullmatch(host)
    if not (parts and is_loopback(parts[1] or parts[2])):
        problem = "the Host header must name this machine, unless the server has an API key"
        raise ApiError(problem, status=403, code="foreign_host")
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        problem = "a page from another Origin is refused, unless the server has an API key"
        raise ApiError(problem, status=403, code="foreign_origin")


def _require_key(key: bytes, headers: Headers, protocols: list[str]) -> None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = [token.strip().encode("latin-1")] if scheme.lower() == "bearer" else []
    for protocol in protocols:
        if protocol.startswith(_KEY_PROTOCOL):
            text = protocol.removeprefix(_KEY_PROTOCOL)
            given += text.encode(), unquote(text).encode()
    if not any(hmac.compare_digest(key, x) for x in given[:3]):
        problem = "the API key is wrong or missing; send it as Authorization: Bearer KEY"
        raise ApiError(problem, status=401, code="invalid_api_key")
