"""The bounded queue in front of a stage.

A step crosses five of these. Unlike anyio's memory streams, one takes no turn of the event loop to hand
over a message that is already there. No stage can hog the loop for that, since so few steps are in flight.
"""

import asyncio
from collections import deque
from typing import Generic, Self, TypeVar

import anyio

T = TypeVar("T")


class Channel(Generic[T]):
    """Has one reader, who iterates over it until it is closed and empty. Either side may close it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._messages: deque[T] = deque()
        self._reader: asyncio.Future[None] | None = None  # What the reader last waited for.
        self._closed = False

    @property
    def queued(self) -> int:
        return len(self._messages)

    def send(self, message: T) -> None:
        """Never waits: a channel has room for all that can be sent to it."""
        if self._closed:
            raise anyio.ClosedResourceError
        if len(self._messages) == self._capacity:
            raise asyncio.QueueFull
        self._messages.append(message)
        self._wake()

    def close(self) -> None:
        self._closed = True
        self._wake()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._messages:
            if self._closed:
                raise StopAsyncIteration
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        return self._messages.popleft()

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
