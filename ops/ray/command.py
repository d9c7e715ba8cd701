"""`headrace serve --replicas`. The command's process is the gateway, so Ray's HTTP proxy is not needed."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import ray
import torch
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from ...pipeline import LoadError
from ...pipeline.telemetry.events import emit
from ..collector import resume_collector
from ..server.catalogs import catalogs_loaded
from ..server.listener import listening
from ..server.process import limit_closing, run_service
from . import cluster
from .app import replicas
from .arguments import Arguments
from .fleet import Fleet
from .gateway import Gateway
from .shares import reservation


def serve_replicas(arguments: Arguments, address: str | None, host: str, port: int) -> Exception | None:
    """Gives the error that ended it, if any."""
    # The same after a restart, which then replaces the replicas that a killed command left on a cluster.
    name = f"headrace-{socket.gethostname()}-{host}-{port or os.getpid()}"
    fleet = Fleet(name, grace_seconds=arguments.grace_seconds)
    gateway = Gateway(arguments, fleet)

    async def service() -> None:
        resume_collector()
        async with listening(gateway, host, port), _connected(arguments, address, name):
            # From here on there are replicas to take down, so a signal no longer exits at once.
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, fleet.stop)
            gateway.replicas = await asyncio.to_thread(_deploy, arguments, name)
            await fleet.start()
            if fleet.draining:
                return
            async with catalogs_loaded(gateway, arguments.catalog_files(), arguments.watch_catalogs):
                fleet.opened = True
                emit(logging.INFO, "server.ready")
                try:
                    await fleet.follow()
                finally:
                    gateway.close()

    return run_service(service(), fleet)


@asynccontextmanager
async def _connected(arguments: Arguments, address: str | None, name: str) -> AsyncIterator[None]:
    try:
        if address:
            await asyncio.to_thread(cluster.join, address)
        else:
            await asyncio.to_thread(_start, arguments)
        yield
    finally:
        limit_closing()
        await asyncio.to_thread(_leave, name)


def _start(arguments: Arguments) -> None:
    each = reservation(arguments)
    # No machine will join this Ray, so replicas that do not fit would wait for ever.
    if each["num_gpus"] and arguments.replicas > (gpus := torch.cuda.device_count()):
        raise LoadError(
            f"--replicas is {arguments.replicas}, and each takes a GPU, of which this machine has {gpus}. "
            "Lower it, or give --device cpu."
        )
    cluster.start(arguments.replicas * each["num_cpus"])


def _deploy(arguments: Arguments, name: str) -> object:
    target = serve.RunTarget(replicas(arguments, attempts=1), name=name, route_prefix=None)
    return serve.run_many([target], wait_for_applications_running=False)[0]


def _leave(name: str) -> None:
    if ray.is_initialized():
        with suppress(RayError, RayServeException):
            serve.delete(name)
        ray.shutdown()
