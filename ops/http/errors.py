"""Error replies."""

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Scope

from ..openai import errors
from ..openai.wire import Json, encode


def describe(error: Exception) -> tuple[int, Json]:
    """The status and the body of the reply."""
    if isinstance(error, HTTPException):
        code = "invalid_api_key" if error.status_code == 401 else None
        return error.status_code, errors.error_body(error.status_code, error.detail, code=code)
    return errors.describe(error)


def note(scope: Scope, error: Exception) -> None:
    """Leaves the error behind a reply for the middleware that logs it."""
    scope.setdefault("state", {})["error"] = error


async def error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 404 and "route" not in request.scope:
        remedy = "Generate with /v1/chat/completions or /v1/completions; /docs lists every route."
        error = HTTPException(404, f"there is no route {request.scope['path'][:100]!r}. {remedy}")
    note(request.scope, error)
    status, body = describe(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return Response(
        encode(body), status, {"Retry-After": "1"} if status == 429 else headers, "application/json"
    )
