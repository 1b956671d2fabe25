"""Refusals and failures, in OpenAI's shape."""

import traceback
from typing import Any

from anabranch.clients.http import RefusedError
from anabranch.core.progress import log
from anabranch.errors import AnabranchError

CLIENT_LEFT = 499  # This is the status that nginx logs.
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """What a client is told instead of an answer. `param` names the field that is at fault."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = _HEADERS.get(status, {})
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def client_left() -> ApiError:
    return ApiError("The client left.", status=CLIENT_LEFT)


def internal_error(error: Exception) -> ApiError:
    """Only the log gets the cause."""
    log.error(f"A request failed.\n{''.join(traceback.format_exception(error)).rstrip()}")
    return ApiError("The server failed on this request. Its log says why.", status=500)


def remote_error(error: Exception) -> ApiError:
    """A client hears only of faults in its own request, since other messages name the remote servers."""
    if not isinstance(error, AnabranchError):
        return internal_error(error)
    if isinstance(error, RefusedError) and error.status == 400:
        return ApiError(f"The remote sampler refused this request: {error.detail}")
    log.error(f"A request failed. {error}")
    return ApiError("The remote sampler is down or overloaded. Try again soon.", status=503, code="remote_unavailable")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    return ApiError(str(error)) if isinstance(error, AnabranchError) else internal_error(error)


def shutting_down() -> ApiError:
    return ApiError("The server is shutting down.", status=503)
