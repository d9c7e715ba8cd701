"""`headrace serve`."""

import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..catalog_files import CatalogFile, named_files
from ..logs.render import Level
from ..logs.setup import Format, configure_logging
from ..server.catalogs import catalogs_loaded
from ..server.headers import KEY_RULE, is_key
from ..server.lifecycle import GRACE_SECONDS, STUCK_SECONDS, Lifecycle
from ..server.process import loading_log, run_service, serve_to_the_end
from .engine import flag, report, with_engine_flags
from .replicas import refuse, run_replicas
from .roles import Role, RoleName, role_of

if TYPE_CHECKING:
    from ..server.front import Front


@with_engine_flags
def serve(
    model: Annotated[str, typer.Argument(envvar="HEADRACE_MODEL", help="A hub id or a folder.")],
    host: Annotated[str, flag("host", "The address to listen on.")] = "127.0.0.1",
    # Kubernetes sets HEADRACE_PORT itself, beside a service that is called headrace.
    port: Annotated[int, flag("http_port", "0 picks a free one.", min=0, max=65535)] = 8000,
    grpc_port: Annotated[
        int | None, flag("grpc_port", "Serve gRPC too, on this port. 0 picks a free one.", min=0, max=65535)
    ] = None,
    role: Annotated[RoleName, flag("role", "Compute only prompts, or only what follows them.")] = "both",
    decode_peer: Annotated[
        list[str] | None,
        flag("decode_peer", "A decode server's gRPC port. May be repeated.", metavar="HOST:PORT"),
    ] = None,
    peer_timeout: Annotated[
        int | None,
        flag("peer_timeout", "A peer that is silent for so many seconds is lost. Default: 10.", min=1),
    ] = None,
    replicas: Annotated[int | None, flag("replicas", "Run this many engines, on Ray Serve.", min=1)] = None,
    ray_address: Annotated[
        str | None, flag("ray_address", "Put the replicas on this cluster.", metavar="HOST:PORT")
    ] = None,
    replica_requests: Annotated[
        int | None, flag("replica_requests", "What a replica takes at once. Default: 32; CUDA: 256.", min=1)
    ] = None,
    served_model_name: Annotated[
        list[str] | None, flag("served_model_name", "The model's name in the API. May be repeated.")
    ] = None,
    api_key: Annotated[str | None, flag("api_key", "Guards every route but the probes.")] = None,
    admin_key: Annotated[str | None, flag("admin_key", "Lets its bearer put and delete catalogs.")] = None,
    catalog: Annotated[
        list[str] | None, flag("catalog", "A catalog to serve. May be repeated.", metavar="NAME=FILE")
    ] = None,
    watch_catalogs: Annotated[bool, flag("watch_catalogs", "Read a catalog's file when it changes.")] = False,
    grace_seconds: Annotated[
        int, flag("grace_seconds", "For running requests, after SIGTERM.", min=0)
    ] = GRACE_SECONDS,
    stuck_seconds: Annotated[
        int, flag("stuck_seconds", "A longer step fails /health.", min=1)
    ] = STUCK_SECONDS,
    log_file: Annotated[Path | None, flag("log_file", "Append the log here, not to standard error.")] = None,
    log_level: Annotated[Level, flag("log_level", "debug adds each step.", case_sensitive=False)] = "info",
    log_format: Annotated[Format, flag("log_format", "Auto is text on a terminal, else JSON.")] = "auto",
    **settings: Any,
) -> None:
    """Serve a model over OpenAI's HTTP API, and over gRPC."""
    # Here, so that --help does not wait for the web framework.
    from ..http.app import create_app
    from ..server.front import Front
    from ..server.listener import listening

    files = _catalog_files(catalog or [])
    if watch_catalogs and not files:
        raise typer.BadParameter("there is no --catalog to watch", param_hint="--watch-catalogs")
    if replicas:
        split = None if role == "both" else role
        refuse("does not work with --replicas", role=split, grpc_port=grpc_port, trace=settings["trace"])
    else:
        refuse("needs --replicas", ray_address=ray_address, replica_requests=replica_requests)
    part = role_of(role, decode_peer or [], peer_timeout, grpc_port, api_key)
    grpc_listening = _grpc_listening(host, grpc_port, part)
    _check_key("api", api_key)
    _check_key("admin", admin_key)
    try:
        configure_logging(log_level, log_file, log_format)
    except OSError as error:
        raise typer.BadParameter(str(error), param_hint="--log-file") from None
    if replicas:
        arguments = settings | {
            "model": model,
            "replicas": replicas,
            "replica_requests": replica_requests,
            "served_model_name": served_model_name,
            "api_key": api_key,
            "admin_key": admin_key,
            "catalog": catalog,
            "watch_catalogs": watch_catalogs,
            "grace_seconds": grace_seconds,
            "stuck_seconds": stuck_seconds,
            "log_level": log_level,
        }
        return _end(run_replicas(arguments, ray_address, host, port), log_file)
    life = Lifecycle(grace_seconds=grace_seconds, stuck_seconds=stuck_seconds)
    front = Front(life, api_key=api_key, admin_key=admin_key, log_content=settings["log_content"])

    async def service() -> None:
        # The socket is first and last: probes are answered during the load, and errors are sent at the end.
        async with (
            listening(front, host, port),
            grpc_listening(front),
            part.open_engine(model, front, progress=loading_log(), **settings) as engine,
            catalogs_loaded(engine, files, watch_catalogs),
        ):
            front.app = create_app(engine, served_model_names=served_model_name or (), admin_key=admin_key)
            await serve_to_the_end(life, engine)

    return _end(run_service(service(), life), log_file)


def _end(fault: Exception | None, log_file: Path | None) -> None:
    if fault:
        if log_file:
            report(fault)
        raise typer.Exit(1)


def _grpc_listening(
    host: str, port: int | None, role: Role
) -> Callable[["Front"], AbstractAsyncContextManager[object]]:
    if port is None:
        return nullcontext
    try:
        from ..grpc.server import listening
    except ModuleNotFoundError as error:
        raise typer.BadParameter(str(error), param_hint="--grpc-port") from None
    return lambda front: listening(front, host, port, *role.services)


def _check_key(kind: str, key: str | None) -> None:
    # Typer takes an empty variable for an absent one, so a secret that went missing would open the server.
    key = os.environ.get(f"HEADRACE_{kind.upper()}_KEY") if key is None else key
    if key is not None and not is_key(key):
        raise typer.BadParameter(f"it {KEY_RULE}", param_hint=f"--{kind}-key")


def _catalog_files(flags: list[str]) -> list[CatalogFile]:
    """Finds what it can before the model is loaded."""
    try:
        files = named_files(flags)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--catalog") from None
    for file in files:
        if not file.path.is_file():
            raise typer.BadParameter(f"there is no file {str(file.path)!r}", param_hint="--catalog")
    return files
