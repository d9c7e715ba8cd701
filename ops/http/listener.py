"""Serves an ASGI app on a socket, with uvicorn."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp

from ...pipeline.telemetry.events import emit
from ..server.tls import Certificate

# This outlasts the idle time of clients and load balancers, or they would send on a closing connection.
_KEEP_ALIVE_SECONDS = 75
_LAST_REPLIES_SECONDS = 2


def _is_news(record: logging.LogRecord) -> bool:
    """An idle TLS client ignores the close, and uvicorn then logs an error though it cancels nothing."""
    return not record.getMessage().startswith("Cancel 0 running task")


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals go to the lifecycle, which goes on answering probes while it drains.


@asynccontextmanager
async def listening(
    app: ASGIApp, host: str, port: int, certificate: Certificate | None = None
) -> AsyncIterator[None]:
    """Leaving the block gives replies that are being sent a moment, and then closes their connections."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as listener:
        # Connections inherit this. asyncio sets it only on sockets of its own making, and without it
        # a reply's body waits for the client's delayed acknowledgement of its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_LAST_REPLIES_SECONDS,
        )
        config.load()
        config.ssl = certificate.context if certificate else None  # uvicorn would read the files again.
        server = _Server(config)
        task = asyncio.create_task(server.serve([listener]))
        address = f"[{host}]" if family == socket.AF_INET6 else host
        scheme = "https" if certificate else "http"
        emit(logging.INFO, "server.listening", url=f"{scheme}://{address}:{listener.getsockname()[1]}")
        try:
            yield
        finally:
            logging.getLogger("uvicorn.error").addFilter(_is_news)
            server.should_exit = True
            await task
