"""The routes, and what stands before them."""

from importlib import resources

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from legato.serving.access import Access
from legato.serving.admission import Admission
from legato.serving.errors import ApiError
from legato.serving.outcomes import Outcomes
from legato.serving.realtime.connection import realtime
from legato.serving.responses import json_response
from legato.serving.service import Service
from legato.serving.speech.routes import transcriptions, translations
from legato.serving.text.chat import chat_completions
from legato.serving.text.completions import completions

_PAGE = resources.files("legato.serving").joinpath("page")
_MEDIA_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(service: Service) -> FastAPI:
    """Handlers read their own requests. FastAPI's injection would cost more than a clip does."""
    # The pages of its documentation would load scripts from other hosts.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.service = service
    posted = {
        "/v1/audio/transcriptions": transcriptions,
        "/v1/audio/translations": translations,
        "/v1/chat/completions": chat_completions,
        "/v1/completions": completions,
    }
    got = {
        "/v1/models": _models,
        "/v1/models/{name:path}": _model,
        "/health": _health,
        "/metrics": _metrics,
        "/": _page,
        "/page/{name}": _page,
    }
    for method, handlers in (("POST", posted), ("GET", got)):
        for path, handler in handlers.items():
            app.router.add_route(path, handler, [method])
    app.router.add_websocket_route("/v1/realtime", realtime)
    app.add_exception_handler(HTTPException, _http_error)
    settings = service.settings
    app.add_middleware(Admission, settings.limits, service.catalog, service.running)
    app.add_middleware(Access, settings.api_key)
    app.add_middleware(Outcomes, service.metrics, {*posted, *got, "/v1/realtime"})
    return app


async def _http_error(request: Request, error: Exception) -> Response:
    return ApiError.of(error).response()


async def _models(request: Request) -> Response:
    return json_response({"object": "list", "data": Service.of(request).catalog.entries()})


async def _model(request: Request) -> Response:
    return json_response(Service.of(request).catalog.entry(request.path_params["name"]))


async def _health(request: Request) -> Response:
    service = Service.of(request)
    status = "ok" if service.catalog.is_warm else "warming_up"
    status = "stopping" if service.stopping.is_set() else status
    return json_response({"status": status}, 200 if status == "ok" else 503)


async def _metrics(request: Request) -> Response:
    return Service.of(request).metrics.response()


async def _page(request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    for file in _PAGE.iterdir():
        if file.name == name:
            kind = _MEDIA_TYPES[name.rpartition(".")[2]]
            return Response(file.read_bytes(), headers=_PAGE_HEADERS, media_type=kind)
    raise HTTPException(404)
