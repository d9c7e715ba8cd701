"""`headrace serve`."""

import asyncio
import re
import socket
from pathlib import Path
from typing import Annotated, Any

import typer

from ...pipeline import CatalogInfo, InvalidRequest
from ..catalog_files import CatalogFile, watch
from .engine import console, open_engine, report, run, with_engine_flags


@with_engine_flags
def serve(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    catalog: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FILE", help="A catalog to serve. May be repeated.")
    ] = None,
    watch_catalogs: Annotated[
        bool, typer.Option("--watch-catalogs", help="Read a catalog's file again when it changes.")
    ] = False,
    admin_key: Annotated[
        str | None,
        typer.Option(envvar="HEADRACE_ADMIN_KEY", help="Lets its bearer put and delete catalogs over HTTP."),
    ] = None,
    **settings: Any,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    import uvicorn

    from ..http.app import create_app

    files = _catalog_files(catalog or [])
    if watch_catalogs and not files:
        raise typer.BadParameter("there is no --catalog to watch", param_hint="--watch-catalogs")
    if admin_key is not None and not re.fullmatch("[!-~]+", admin_key):
        raise typer.BadParameter("it has to be ASCII, not empty and without spaces", param_hint="--admin-key")

    async def command() -> None:
        # First, so that a port in use is found before the model is loaded.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as listener:
            # Connections inherit this. asyncio sets it only on sockets of its own making, and without it
            # a reply's body waits for the client's delayed acknowledgement of its headers.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with open_engine(model, settings) as engine:
                for file in files:
                    _show_catalog(await file.load(engine))
                config = uvicorn.Config(
                    create_app(engine, admin_key=admin_key), log_level="warning", lifespan="off"
                )
                address = f"[{host}]" if family == socket.AF_INET6 else host
                console.print(f"Listening on http://{address}:{listener.getsockname()[1]}")
                async with asyncio.TaskGroup() as tasks:
                    watcher = tasks.create_task(watch(engine, files if watch_catalogs else [], _show_catalog))
                    await uvicorn.Server(config).serve([listener])
                    watcher.cancel()

    run(command())


def _catalog_files(flags: list[str]) -> list[CatalogFile]:
    """Finds what it can before the model is loaded."""
    files: dict[str, CatalogFile] = {}
    for flag in flags:
        name, _, path = flag.partition("=")
        if not (name and path):
            raise typer.BadParameter(f"{flag!r} is not NAME=FILE", param_hint="--catalog")
        if name in files:
            raise typer.BadParameter(f"the name {name!r} is given twice", param_hint="--catalog")
        files[name] = file = CatalogFile(name, Path(path).expanduser())
        if not file.path.is_file():
            raise typer.BadParameter(f"there is no file {path!r}", param_hint="--catalog")
    return list(files.values())


def _show_catalog(outcome: CatalogInfo | InvalidRequest) -> None:
    if isinstance(outcome, InvalidRequest):
        report(outcome)
    else:
        console.print(f"Catalog {outcome.name!r}: {outcome.items:,} items, version {outcome.version}")
