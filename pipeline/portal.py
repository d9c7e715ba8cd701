"""An event loop on a thread of its own, which blocking callers hand their work to."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager, suppress
from typing import TypeVar

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal

from ..models.errors import HeadraceError
from ..stages.requests.errors import EngineClosed

T = TypeVar("T")

# An interrupt wakes a waiting thread only if it comes as a signal to that very thread.
_INTERRUPT_SECONDS = 0.05


class Portal:
    """Wraps anyio's portal, whose calls go on running when their callers are interrupted."""

    def __init__(self, portal: BlockingPortal) -> None:
        self._portal = portal
        self._thread = portal.call(threading.current_thread)
        self._closed = False
        self._leaves: set[Callable[[], Awaitable[None]]] = set()  # Each ends a block that is still open.
        self._lock = threading.Lock()  # Work that reached a loop as it stops would never be answered.

    @classmethod
    @contextmanager
    def open(cls) -> Iterator["Portal"]:
        with start_blocking_portal() as blocking:
            portal = cls(blocking)
            try:
                yield portal
            finally:
                portal._close()

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Waits for the work. An exception in the waiting thread, such as Ctrl-C's, cancels it."""
        abandoned: Future[None] = Future()  # It exists before the work, which may start after the interrupt.

        async def run() -> T:
            with anyio.CancelScope() as scope:
                abandoned.add_done_callback(lambda _: scope.cancel())
                return await work()
            raise HeadraceError("the caller has left")

        async def abandon() -> None:
            abandoned.set_result(None)

        try:
            running = self._start(run)
            while not running.done():
                wait([running], _INTERRUPT_SECONDS)
        except BaseException:
            with suppress(HeadraceError):
                self._start(abandon)
            raise
        if running.cancelled():  # The loop has stopped.
            raise EngineClosed("the engine is closed")
        return running.result()

    @contextmanager
    def entered(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """Enters the manager on the loop, and leaves it also if an interrupt comes while it is entered."""
        stack, turn = AsyncExitStack(), asyncio.Lock()

        async def enter() -> T:
            async with turn:
                return await stack.enter_async_context(manager)

        async def leave() -> None:
            with anyio.CancelScope(shield=True):
                async with turn:
                    await stack.aclose()

        self._leaves.add(leave)
        try:
            yield self.call(enter)
        finally:
            self._leaves.discard(leave)
            with suppress(EngineClosed):
                self.call(leave)

    def check_thread(self) -> None:
        """Refuses a caller whose wait would never end."""
        if threading.current_thread() is self._thread:
            raise HeadraceError("a SyncEngine cannot be called from its own thread, as by a log handler")
        if not (self._thread.is_alive() or self._closed):
            raise HeadraceError("a SyncEngine does not survive a fork. Open one in each process, after it.")

    def _close(self) -> None:
        """Leaves the open blocks first. A stopping loop would close their nested generators in any order."""
        try:
            for leave in self._leaves.copy():
                self.call(leave)
        finally:
            with self._lock:
                self._closed = True

    def _start(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        self.check_thread()
        with self._lock:
            if self._closed:
                raise EngineClosed("the engine is closed")
            return self._portal.start_task_soon(work)
