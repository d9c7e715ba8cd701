"""A service's life, whatever its transport: it loads, serves, drains and stops."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ...pipeline import Engine, EngineClosed, Stats
from ...pipeline.telemetry.events import emit

GRACE_SECONDS = 25
STUCK_SECONDS = 120
_POLL_SECONDS = 0.2


class Lifecycle:
    def __init__(self, *, grace_seconds: float = GRACE_SECONDS, stuck_seconds: float = STUCK_SECONDS) -> None:
        self._grace_seconds = grace_seconds
        self._stuck_seconds = stuck_seconds
        self._engine: Engine | None = None
        self._requests = 0
        self._drain_ends: float | None = None  # On the loop's clock.
        self._changed = asyncio.Event()

    @property
    def loading(self) -> bool:
        return self._engine is None

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise EngineClosed("the model is still loading")
        return self._engine

    @property
    def draining(self) -> bool:
        return self._drain_ends is not None

    def stats(self) -> Stats | None:
        """None unless an engine runs."""
        try:
            return self._engine.stats() if self._engine else None
        except EngineClosed:
            return None

    def why_unhealthy(self) -> str | None:
        """A reason to restart the process. Loading and draining are none."""
        if self.loading:
            return None
        if not (stats := self.stats()):
            return "the engine has stopped"
        if stats.stalled_seconds > self._stuck_seconds:
            return f"a step has been stuck for {stats.stalled_seconds:,.0f} s"
        return None if stats.weights_intact else "a failed update left the weights incomplete"

    def why_closed(self) -> str | None:
        """A reason to refuse a request. Cheap enough to ask for each."""
        if self.draining:
            return "the server is shutting down"
        return "the model is still loading" if self.loading else None

    def why_unready(self) -> str | None:
        """A reason to send requests elsewhere."""
        return self.why_closed() or self.why_unhealthy()

    @contextmanager
    def request(self) -> Iterator[None]:
        """A drain waits for the block, so it has to last until the reply is sent."""
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            if self.draining:
                self._changed.set()

    def stop(self) -> None:
        """Begins to drain. A second call ends the grace time."""
        now = asyncio.get_running_loop().time()
        if self.draining:
            self._drain_ends = now
        else:
            self._drain_ends = now + self._grace_seconds
            emit(logging.INFO, "server.draining", requests=self._requests, grace_seconds=self._grace_seconds)
        self._changed.set()

    def begin(self, engine: Engine) -> None:
        """Ends the loading. Enough on its own where something else supervises the engine."""
        self._engine = engine

    async def serve(self, engine: Engine) -> None:
        """Takes requests until it has been stopped and has drained. Raises `EngineClosed` if the engine dies.

        Closing the engine afterwards fails the requests that outlasted the grace time.
        """
        self.begin(engine)
        emit(logging.INFO, "server.ready")
        trouble = None
        while not self._drained():
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._changed.wait()
            before, trouble = trouble, self.why_unhealthy()
            if trouble:
                engine.stats()  # Raises if it has died.
                if not before:
                    emit(logging.ERROR, "server.unhealthy", error=trouble)

    def _drained(self) -> bool:
        if self._drain_ends is None:
            return False
        return not self._requests or asyncio.get_running_loop().time() >= self._drain_ends
