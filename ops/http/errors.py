"""Errors in OpenAI's shape."""

import re
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from ...pipeline import EngineClosed, InvalidRequest, Overloaded, RequestTimeout
from .options import HTTP_NAMES

_STATUSES = {InvalidRequest: 400, RequestTimeout: 408, Overloaded: 429, EngineClosed: 503}
_PYTHON_NAMES = re.compile("|".join(HTTP_NAMES))


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = _STATUSES.get(type(error), 500), str(error)
    field = error.field if isinstance(error, InvalidRequest) else None
    if field in HTTP_NAMES:
        field, message = HTTP_NAMES[field], _PYTHON_NAMES.sub(lambda name: HTTP_NAMES[name[0]], message)
    kind = (
        "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    )
    return status, {"error": {"message": message, "type": kind, "param": field, "code": None}}


async def error_response(request: Request, error: Exception) -> JSONResponse:
    request.scope.setdefault("state", {})["error"] = error
    status, body = describe(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return JSONResponse(body, status, {"Retry-After": "1"} if status == 429 else headers)
