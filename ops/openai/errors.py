"""Errors in OpenAI's shape."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ...pipeline import EngineClosed, HeadraceError, InvalidRequest, Overloaded, RequestTimeout
from ...stages.requests.errors import ContextExceeded
from .options import HTTP_NAMES
from .wire import Json


class UnknownModel(HeadraceError):
    """The request names a model that is not served."""


_STATUSES = {InvalidRequest: 400, UnknownModel: 404, RequestTimeout: 408, Overloaded: 429, EngineClosed: 503}
_TOO_LONG = "context_length_exceeded"
_PYTHON_NAMES = re.compile("|".join(HTTP_NAMES))


def describe(error: Exception) -> tuple[int, Json]:
    """The status and the body of the reply."""
    if not isinstance(error, HeadraceError):  # Its text was not written for clients.
        return 500, error_body(500, f"the server failed with {type(error).__name__}; its log has the cause")
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
    if isinstance(error, UnknownModel):
        return status, error_body(status, str(error), "model", "model_not_found")
    message, field = str(error), error.field if isinstance(error, InvalidRequest) else None
    if field in HTTP_NAMES:
        field, message = HTTP_NAMES[field], _PYTHON_NAMES.sub(lambda name: HTTP_NAMES[name[0]], message)
    if isinstance(error, ContextExceeded):  # LangChain looks for the code in the message.
        return status, error_body(status, f"{message} ({_TOO_LONG})", field, _TOO_LONG)
    return status, error_body(status, message, field)


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = (
        "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    )
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


@contextmanager
def renaming(field: str, name: str) -> Iterator[None]:
    """Has a refusal of the engine's `field` point at the request's field `name`."""
    try:
        yield
    except InvalidRequest as error:
        if error.field != field:
            raise
        raise type(error)(str(error).replace(f"{field}[", f"{name}["), name) from None
