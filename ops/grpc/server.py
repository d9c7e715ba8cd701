"""gRPC services on a socket."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Protocol

import grpc

from ...pipeline.telemetry.events import emit
from ..server.front import Front
from .door import Door
from .generation import Generation
from .health import Health
from .pings import MOST, ping_options
from .values import MAX_REQUEST_BYTES

_LAST_REPLIES_SECONDS = 2
_OPTIONS = {
    "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
    # Or a second server on the same port would start, and take some of the first one's connections.
    "grpc.so_reuseport": 0,
    # Or a burst of calls that outruns the event loop would be cancelled, not queued or refused.
    "grpc.server.max_pending_requests": MOST,
    "grpc.server.max_pending_requests_hard_limit": MOST,
    **ping_options(every=10, patience=20),
    "grpc.http2.min_ping_interval_without_data_ms": 500,  # Clients may ping too, during a long prefill.
}


class Service(Protocol):
    """Each of its methods runs inside `Door.call`."""

    @property
    def name(self) -> str: ...

    def add_to(self, server: grpc.aio.Server) -> None: ...


@asynccontextmanager
async def listening(
    front: Front, host: str, port: int, *more: Callable[[Door], Service]
) -> AsyncIterator[str]:
    """Serves generation, health and `more`, and gives the address.

    Leaving the block gives replies that are being sent a moment, and then cancels their calls.
    """
    server = grpc.aio.server(options=list(_OPTIONS.items()))
    door = Door(front)
    services = [Generation(door), *(make(door) for make in more)]
    for service in services:
        service.add_to(server)
    Health(door.life, [service.name for service in services]).add_to(server)
    host = f"[{host}]" if ":" in host else host
    try:
        address = f"{host}:{server.add_insecure_port(f'{host}:{port}')}"
    except RuntimeError:
        raise OSError(f"gRPC cannot listen on {host}:{port}. Is the port in use?") from None
    await server.start()
    emit(logging.INFO, "grpc.listening", address=address)
    try:
        yield address
    finally:
        await server.stop(_LAST_REPLIES_SECONDS)
