"""A server as the whole of a process: its signals, and an exit that nothing can hold up."""

import asyncio
import gc
import logging
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from functools import cache
from typing import Any, NoReturn

from ...pipeline import HeadraceError
from ...pipeline.telemetry.events import emit
from .lifecycle import Lifecycle

_CLOSING_SECONDS = 20


def run_server(server: Coroutine[Any, Any, None], lifecycle: Lifecycle[Any]) -> Exception | None:
    """Runs the server with SIGTERM and Ctrl-C going to the lifecycle. Returns the error that ended it."""

    def stop() -> None:
        if lifecycle.loading:  # No request is running, and a download or a read cannot be interrupted.
            emit(logging.INFO, "server.stopped")
            _exit(0)
        lifecycle.stop()

    async def main() -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        await server

    try:
        asyncio.run(main())
    except (HeadraceError, OSError) as error:
        emit(logging.ERROR, "server.failed", error=str(error))
        return error
    emit(logging.INFO, "server.stopped")
    return None


def resume_gc() -> None:
    """Turns on the garbage collector, and keeps it from walking what imports and loading made."""
    gc.freeze()
    gc.enable()


def start_exit_timer() -> None:
    """Gives the process a limited time to close, and then ends it."""
    timer = threading.Timer(_CLOSING_SECONDS, _give_up)
    timer.daemon = True
    timer.start()


def progress_logger() -> Callable[[str, float], None]:
    """Returns a `progress` for `Engine.open`, which logs each phase once."""
    log_once = cache(lambda phase: emit(logging.INFO, "engine.loading", phase=phase))
    return lambda phase, share: log_once(phase)


def _give_up() -> None:
    emit(logging.ERROR, "server.failed", error=f"the engine did not close within {_CLOSING_SECONDS} s")
    _exit(1)


def _exit(status: int) -> NoReturn:
    logging.shutdown()
    os._exit(status)
