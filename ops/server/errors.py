"""The errors that a server adds to the engine's, and what a client is told of any error."""

from dataclasses import dataclass

from ...pipeline import EngineClosed, HeadraceError, InvalidRequest, Overloaded, RequestTimeout


class Unauthenticated(HeadraceError):
    """The call lacks the server's API key."""


class UnknownModel(HeadraceError):
    """The request names a model that is not served."""


class NotServing(EngineClosed):
    """The server refused a request that no engine has taken, so the client may send it again."""


# Logs and metrics use HTTP's numbers, whatever the transport. Any other error is a 500.
_STATUSES = {
    InvalidRequest: 400,
    Unauthenticated: 401,
    UnknownModel: 404,
    RequestTimeout: 408,
    Overloaded: 429,
    EngineClosed: 503,
}


@dataclass(frozen=True, slots=True)
class ErrorInfo:
    status: int
    message: str
    field: str | None = None  # Names the request's field that is at fault.
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "ErrorInfo":
        if not isinstance(error, HeadraceError):  # Its text was not written for clients.
            return cls(500, f"the server failed with {type(error).__name__}; its log has the cause")
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
        return cls(status, str(error), error.field if isinstance(error, InvalidRequest) else None)
