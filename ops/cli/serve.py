"""`headrace serve`."""

import socket
from typing import Annotated, Any

import typer

from .engine import console, open_engine, run, with_engine_flags


@with_engine_flags
def serve(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    **settings: Any,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    import uvicorn

    from ..http.app import create_app

    async def command() -> None:
        # First, so that a port in use is found before the model is loaded.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as listener:
            # Connections inherit this. asyncio sets it only on sockets of its own making, and without it
            # a reply's body waits for the client's delayed acknowledgement of its headers.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with open_engine(model, settings) as engine:
                config = uvicorn.Config(create_app(engine), log_level="warning", lifespan="off")
                address = f"[{host}]" if family == socket.AF_INET6 else host
                console.print(f"Listening on http://{address}:{listener.getsockname()[1]}")
                await uvicorn.Server(config).serve([listener])

    run(command())
