"""The engine over gRPC. Needs the extra `grpc`."""

try:
    import google.protobuf  # noqa: F401
    import grpc  # noqa: F401
    import grpc_health  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. For gRPC, install headrace[grpc].", name=error.name) from None

from ..server.errors import Unauthenticated
from .client import Client, RemoteStream

__all__ = ["Client", "RemoteStream", "Unauthenticated"]
