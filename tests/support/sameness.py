"""Same request, same answer: runs requests under every condition that must not change a bit of it.

A feature's test is one call, `await assert_same_answers(folder, calls)`.
"""

import asyncio
from dataclasses import dataclass

from headrace.pipeline import Engine


class Call:
    """The arguments of one `Engine.generate`. A sampled call needs a seed."""

    def __init__(self, prompt, **options):
        self.prompt = prompt
        self.options = options

    def on(self, engine):
        return engine.generate(self.prompt, **self.options)


@dataclass(frozen=True)
class Answer:
    """What a result says apart from its id and its use of the cache. Floats compare exactly."""

    sequences: list
    prompt_logprobs: list | None
    prompt_top_logprobs: list | None
    hidden_states: list | None

    @classmethod
    def of(cls, result):
        hidden_states = None if result.hidden_states is None else result.hidden_states.tolist()
        return cls(result.sequences, result.prompt_logprobs, result.prompt_top_logprobs, hidden_states)


async def one_by_one(engine, calls):
    return [await call.on(engine) for call in calls]


async def all_at_once(engine, calls):
    return await asyncio.gather(*(call.on(engine) for call in calls))


async def until_idle(engine):
    """A step may still be in flight when the last caller has its answer. Returns the stats after it."""
    async with asyncio.timeout(30):
        while True:
            stats = engine.stats()
            scheduler = stats.stages["scheduler"]
            if scheduler.steps == stats.stages["dispatcher"].steps and not (
                scheduler.queued or stats.requests_running or stats.requests_waiting or stats.blocks_used
            ):
                return stats
            await asyncio.sleep(0)


async def assert_same_answers(model, calls, *, tight_cache_tokens, **settings):
    """Compares the calls' answers alone with those in a crowd, cached, chunked and preempted.

    `tight_cache_tokens` has to hold each call but not all of them, and some prompt has to fill a block:
    a condition that did not arise fails the check. Returns the results of the calls alone.
    """

    def engine_with(**condition):
        return Engine.open(model, **{"kv_cache_tokens": 16384, "threads": 1} | settings | condition)

    async with engine_with(steps_in_flight=1, prefix_cache=False) as engine:
        alone = await one_by_one(engine, calls)

    async def check(condition, engine, run=all_at_once):
        for index, (result, expected) in enumerate(zip(await run(engine, calls), alone, strict=True)):
            assert Answer.of(result) == Answer.of(expected), f"call {index} changed {condition}"
        return await until_idle(engine)

    async with engine_with(steps_in_flight=2) as engine:
        first = await check("with two steps in flight", engine, one_by_one)
        second = await check("in a crowd, from the cache", engine)
        assert second.cached_tokens > first.cached_tokens, "no prompt came from the cache"

    async with engine_with(threads=3, prefix_cache=False) as engine:
        await check("in a crowd, on three threads", engine)

    for steps in (1, 2):
        async with engine_with(steps_in_flight=steps, max_step_tokens=7, max_step_rows=3) as engine:
            await check(f"in small steps, {steps} in flight", engine)
        async with engine_with(steps_in_flight=steps, kv_cache_tokens=tight_cache_tokens) as engine:
            stats = await check(f"when preempted, with {steps} in flight", engine)
            assert stats.preemptions, "nothing was preempted: lower tight_cache_tokens or generate more"
    return alone
