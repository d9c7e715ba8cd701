"""Retries a call to a deployment. The call must do no harm if it gets through twice."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from ray.exceptions import ActorDiedError, ActorUnavailableError
from ray.serve.exceptions import BackPressureError

T = TypeVar("T")

PAUSE_SECONDS = 1


async def call_with_retries(call: Callable[[], Awaitable[T]]) -> T:
    while True:
        with suppress(ActorDiedError, ActorUnavailableError, BackPressureError):
            return await call()
        await asyncio.sleep(PAUSE_SECONDS)
