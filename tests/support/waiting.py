"""Waits for a condition, and holds an engine of this process still."""

import asyncio
from contextlib import asynccontextmanager

from support.commands import PATIENCE
from support.steering import Gate


async def until(condition):
    """Asks the condition once in each turn of the event loop. Fails at a deadline."""
    async with asyncio.timeout(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0)


@asynccontextmanager
async def held(engine):
    """No step moves until the block ends, or calls the function that it is given."""
    with Gate() as gate:
        holder = asyncio.create_task(engine.generate([1], max_new_tokens=1, logits_processors=[gate]))
        await gate.reached.wait()
        yield gate.__exit__
    await holder
