"""Failures, in the form in which OpenAI's clients expect them."""

import contextlib
import logging
import traceback
from collections.abc import Iterator
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

import legato as lg
from legato.serving.responses import json_response

log = logging.getLogger("legato.serving")

#: What a model raises for a mistake of its caller's.
_MISTAKES = (lg.ArgumentError, lg.DTypeError, lg.FileError, lg.ShapeError)
_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    """`param` is the field of the request that is at fault."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.param, self.status, self.code = message, param, status, code

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        """A fault of ours is logged without its message, which may quote a request."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            return cls(error.detail, status=error.status_code)
        if isinstance(error, _MISTAKES):
            return cls(error.message)
        frames = "".join(traceback.format_tb(error.__traceback__))
        log.error("%s, raised at\n%s", type(error).__name__, frames.rstrip())
        if isinstance(error, MemoryError):
            return cls("the server is out of memory; try again", status=503, code="out_of_memory")
        return cls(f"the server failed with {type(error).__name__}; see its log", status=500)

    @property
    def fields(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}

    def response(self) -> Response:
        headers = {"Retry-After": "1"} if self.status in (429, 503) else {}
        headers |= {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}
        return json_response({"error": self.fields}, self.status, headers)


def refusal(param: str, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(f"{param}: {problem}", param, code=code)


@contextlib.contextmanager
def blaming(param: str) -> Iterator[None]:
    try:
        yield
    except _MISTAKES as error:
        raise refusal(param, error.message) from None
