"""A call to a deployment that has to get through, and does no harm if it gets through twice."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from ray.exceptions import ActorDiedError, ActorUnavailableError
from ray.serve.exceptions import BackPressureError

T = TypeVar("T")

PAUSE_SECONDS = 1


async def until_answered(call: Callable[[], Awaitable[T]]) -> T:
    while True:
        with suppress(ActorDiedError, ActorUnavailableError, BackPressureError):
            return await call()
        await asyncio.sleep(PAUSE_SECONDS)
