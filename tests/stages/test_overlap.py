import asyncio
import threading
from dataclasses import replace

import anyio
import pytest

from headrace.pipeline.runtime.wiring import Pipeline
from headrace.pipeline.settings import Settings
from headrace.pipeline.startup.loading import load
from headrace.stages.messages import Submit
from support.checkpoints import random_tokens
from support.sameness import Call, until_idle
from support.stepping import Caller, Stepper
from support.waiting import until

ENDLESS = Call(random_tokens(20), temperature=0, max_new_tokens=900, ignore_eos=True)


class WatchedDevice:
    """Notes which buffers are uploaded, and holds the compute stream before one piece of work."""

    def __init__(self, device, held_work):
        self.uploads = []
        self.holding = asyncio.Event()
        self.gate = threading.Event()
        self._device = device
        self._until_held = held_work

    def __getattr__(self, name):
        return getattr(self._device, name)

    def upload(self, buffer, words):
        self.uploads.append(buffer)
        return self._device.upload(buffer, words)

    def compute(self, work, *after):
        if self._until_held == 0:
            self._device.compute(self.gate.wait)
            self.holding.set()
        self._until_held -= 1
        return self._device.compute(work, *after)


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("held", [0, 3])
@pytest.mark.parametrize("penalty", [1.0, 1.2])
async def test_a_held_step_lets_only_the_next_one_be_staged(tiny, steps_in_flight, held, penalty):
    settings = Settings(kv_cache_tokens=1024, steps_in_flight=steps_in_flight, threads=1)
    call = Call(random_tokens(20), max_new_tokens=8, ignore_eos=True, repetition_penalty=penalty)
    async with load(str(tiny), settings, lambda *_: None) as loaded, anyio.create_task_group() as tasks:
        device = WatchedDevice(loaded.device, held_work=2 * held)  # A forward and a sample for each step.
        pipeline = Pipeline(replace(loaded, device=device), settings)
        caller = Caller(loaded, call, abort=None)
        tasks.start_soon(pipeline.run)
        try:
            pipeline.send(Submit(caller.request))
            await device.holding.wait()
            await until(lambda: pipeline.stats().stages["dispatcher"].steps >= held)
            await anyio.wait_all_tasks_blocked()
            steps = {name: stage.steps for name, stage in pipeline.stats().stages.items()}
            uploads, delivered = len(device.uploads), len(caller.tokens[0])
        finally:
            device.gate.set()
        await until_idle(pipeline)
        tasks.cancel_scope.cancel()

    staged = held + steps_in_flight
    assert steps["scheduler"] == steps["model_input_gatherer"] == steps["forward"] == staged
    assert uploads == 2 * staged  # Each step's batch, and its draws.
    assert steps["dispatcher"] == delivered == held
    assert len(caller.tokens[0]) == 8


@pytest.mark.parametrize("steps_before", [0, 1, 5])
async def test_a_cancelled_request_is_freed_within_two_steps(tiny, steps_before):
    settings = Settings(kv_cache_tokens=4096, threads=1)
    async with load(str(tiny), settings, lambda *_: None) as loaded:
        stepper = Stepper(loaded, settings)
        bystander = stepper.submit(Call([1], max_new_tokens=12, ignore_eos=True))
        cancelled = stepper.submit(Call(ENDLESS.prompt, **ENDLESS.options, num_return_sequences=3))
        for _ in range(steps_before):
            await stepper.step()
        while stepper.plan():
            pass
        cancelled.fail(RuntimeError("cancelled"))
        pool = stepper.scheduler.cache.pools[0]
        assert pool.total - pool.free > 1  # Steps in flight still write to its blocks.
        await stepper.step()
        await stepper.step()
        assert cancelled.is_released
        assert pool.total - pool.free == 1
        await stepper.drain()
        assert len(bystander.tokens[0]) == 12


async def test_leaving_a_stream_plans_no_further_step(engine):
    async with engine.stream(ENDLESS.prompt, **ENDLESS.options) as updates:
        await anext(updates)
    settled = engine.stats().stages["dispatcher"].steps
    assert (await until_idle(engine)).stages["dispatcher"].steps <= settled + 2
