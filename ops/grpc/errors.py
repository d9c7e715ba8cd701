"""The engine's errors as gRPC statuses, and back."""

from typing import NamedTuple

import grpc

from ...pipeline import EngineClosed, HeadraceError, InvalidRequest, Overloaded, RequestFailed, RequestTimeout


class Unauthenticated(HeadraceError):
    """The call lacks the server's API key."""


class Status(NamedTuple):
    code: grpc.StatusCode
    details: str
    trailing_metadata: tuple[tuple[str, str], ...] = ()


_CODES: dict[type[HeadraceError], grpc.StatusCode] = {
    InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    RequestTimeout: grpc.StatusCode.DEADLINE_EXCEEDED,
    EngineClosed: grpc.StatusCode.UNAVAILABLE,
}
_FIELD = "headrace-field"
# A status is a header, in which a byte may take three, and clients drop headers above 8 KiB.
_MOST_BYTES = 2000


def encode_error(error: Exception) -> Status:
    if not isinstance(error, HeadraceError):  # Its text was not written for clients.
        message = f"the server failed with {type(error).__name__}; its log has the cause"
        return Status(grpc.StatusCode.INTERNAL, message)
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), grpc.StatusCode.INTERNAL)
    details = str(error).encode(errors="replace")[:_MOST_BYTES].decode(errors="ignore")
    field = error.field if isinstance(error, InvalidRequest) else None
    return Status(code, details, ((_FIELD, field),) if field else ())


def with_remedy(details: str) -> str:
    """For gRPC's own words on the likeliest mistake."""
    return f"{details}. Give the server's --grpc-port." if "connect an http1.x server" in details else details


def decode_error(error: grpc.aio.AioRpcError) -> HeadraceError:
    """A server that cannot be reached is `EngineClosed`, like one that is shutting down."""
    kind = next((kind for kind, code in _CODES.items() if code == error.code()), RequestFailed)
    message = with_remedy(error.details() or error.code().name)
    if kind is not InvalidRequest:
        return kind(message)
    field = error.trailing_metadata().get(_FIELD)
    return InvalidRequest(message, field if isinstance(field, str) else None)
