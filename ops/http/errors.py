"""Errors as HTTP responses."""

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Scope

from ...pipeline import Overloaded
from ..openai.protocol import errors as openai_errors
from ..server.errors import ErrorInfo, NotServing, Unauthenticated
from ..server.wire import encode

KEY_REMEDY = "this route needs the header 'Authorization: Bearer KEY'"


def describe(error: Exception) -> ErrorInfo:
    if isinstance(error, HTTPException):
        return ErrorInfo(error.status_code, error.detail)
    return openai_errors.describe(error)


def encode_error(error: Exception) -> bytes:
    return encode(openai_errors.error_body(describe(error)))


def error_response(error: Exception) -> Response:
    headers = error.headers if isinstance(error, HTTPException) else None
    if isinstance(error, Overloaded | NotServing):
        headers = {"Retry-After": "1"}
    elif isinstance(error, Unauthenticated):
        headers = {"WWW-Authenticate": "Bearer"}
    return Response(encode_error(error), describe(error).status, headers, "application/json")


def note_error(scope: Scope, error: Exception) -> None:
    """Leaves the error in the scope, where the middleware finds it and logs it."""
    scope.setdefault("state", {})["error"] = error


async def handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 404 and "route" not in request.scope:
        remedy = "Generate with /v1/chat/completions or /v1/completions; /docs lists every route."
        error = HTTPException(404, f"there is no route {request.scope['path'][:100]!r}. {remedy}")
    note_error(request.scope, error)
    return error_response(error)
