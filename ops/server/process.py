"""A service as the whole of a process: its signals, and an exit that nothing can hold up."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from ...pipeline import Engine, HeadraceError
from ...pipeline.telemetry.events import emit
from ..collector import resume_collector
from .lifecycle import Lifecycle

_CLOSING_SECONDS = 20


def run_service(service: Coroutine[Any, Any, None], life: Lifecycle) -> Exception | None:
    """Runs it with SIGTERM and Ctrl-C going to the lifecycle. Gives the error that ended it, if any."""

    def stop() -> None:
        if life.loading:  # No request is running, and a download or a read cannot be interrupted.
            emit(logging.INFO, "server.stopped")
            _exit(0)
        life.stop()

    async def main() -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        await service

    try:
        asyncio.run(main())
    except (HeadraceError, OSError) as error:
        emit(logging.ERROR, "server.failed", error=str(error))
        return error
    emit(logging.INFO, "server.stopped")
    return None


async def serve_to_the_end(life: Lifecycle, engine: Engine) -> None:
    """After this the process has a limited time, since closing the engine waits for a step, stuck or not."""
    resume_collector()
    try:
        await life.serve(engine)
    finally:
        limit_closing()


def limit_closing() -> None:
    timer = threading.Timer(_CLOSING_SECONDS, _give_up)
    timer.daemon = True
    timer.start()


def loading_log() -> Callable[[str, float], None]:
    """A `progress` for `Engine.open`, which logs each phase once."""
    seen = set()

    def progress(phase: str, share: float) -> None:
        if phase not in seen:
            seen.add(phase)
            emit(logging.INFO, "engine.loading", phase=phase)

    return progress


def _give_up() -> None:
    emit(logging.ERROR, "server.failed", error=f"the engine did not close within {_CLOSING_SECONDS} s")
    _exit(1)


def _exit(status: int) -> NoReturn:
    logging.shutdown()
    os._exit(status)
