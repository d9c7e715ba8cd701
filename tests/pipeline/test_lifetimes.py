"""Waiting, timeouts, cancellation, faults and closing: every caller gets an answer."""

import asyncio
import gc
import threading
import weakref

import anyio
import pytest

from headrace.models.execution.runner import Runner
from headrace.pipeline import Engine, EngineClosed, InvalidRequest, Overloaded, RequestFailed, RequestTimeout
from headrace.pipeline.text.tokenizer import Tokenizer
from headrace.stages.dispatcher import Dispatcher
from support.steering import Gate

ENDLESS = {"prompt": "Hello", "ignore_eos": True}
SHORT = {"prompt": "Hello", "max_new_tokens": 4, "seed": 0}


@pytest.fixture
async def single(tiny):
    """An engine that admits one request at a time."""
    async with Engine.open(tiny, kv_cache_tokens=2048, max_requests=1) as engine:
        yield engine


async def test_callers_past_the_limit_wait_their_turn(single):
    finished = []

    async def call(number):
        await single.generate(**SHORT)
        stats = single.stats()
        assert stats.requests_running + stats.requests_waiting <= 1
        finished.append(number)

    await asyncio.gather(*map(call, range(8)))
    assert finished == list(range(8))


async def test_a_caller_that_will_not_wait_is_overloaded(single):
    async with single.stream(**SHORT) as stream:
        with pytest.raises(Overloaded, match="max_requests"):
            await single.generate(**SHORT, wait=False)
        result = await stream.result()
        assert (await single.generate(**SHORT, wait=False)).sequences == result.sequences


async def test_a_refused_request_gives_its_place_back(single):
    with pytest.raises(InvalidRequest):
        await single.generate([-1])
    assert (await single.generate(**SHORT, wait=False)).usage.output_tokens == 4


async def test_a_timeout_covers_waiting_and_running(single):
    with Gate() as gate:
        async with single.stream(**ENDLESS, logits_processors=[gate]):
            await gate.reached.wait()
            with pytest.raises(RequestTimeout, match=r"0\.01 s"):
                await single.generate(**SHORT, timeout=0.01)
        with pytest.raises(RequestTimeout, match=r"0\.05 s"):
            await single.generate(**SHORT, timeout=0.05)
    assert (await single.generate(**SHORT, timeout=600)).usage.output_tokens == 4
    assert single.stats().blocks_used == 0


@pytest.mark.parametrize("turns", [1, 2, 5, 20, 100, 400])
async def test_cancelling_frees_the_request_within_two_steps(single, turns):
    call = asyncio.create_task(single.generate(**ENDLESS))
    for _ in range(turns):
        await anyio.lowlevel.checkpoint()
    call.cancel()
    before = single.stats().stages["scheduler"].steps
    await single.generate("Hello", max_new_tokens=1)
    assert call.cancelled()
    assert single.stats().stages["scheduler"].steps <= before + 2 + 1
    assert single.stats().blocks_used == 0


async def test_leaving_a_stream_aborts_its_request(single):
    async with single.stream(**ENDLESS) as stream:
        await anext(stream)
        before = single.stats().stages["scheduler"].steps
    await single.generate("Hello", max_new_tokens=1)
    assert single.stats().stages["scheduler"].steps <= before + 2 + 1
    assert single.stats().blocks_used == 0
    with pytest.raises(RequestFailed, match="aborted"):
        await stream.result()


async def test_closing_answers_running_waiting_and_later_callers(tiny):
    async with Engine.open(tiny, kv_cache_tokens=2048, max_requests=2) as engine:
        with Gate() as gate:
            calls = [engine.generate(**ENDLESS, logits_processors=[gate]) for _ in range(5)]
            answers = asyncio.gather(*calls, return_exceptions=True)
            await gate.reached.wait()
    assert [type(answer) for answer in await answers] == [EngineClosed] * 5
    with pytest.raises(EngineClosed):
        await engine.generate(**SHORT)
    with pytest.raises(EngineClosed):
        engine.stats()


async def test_a_fault_reaches_every_caller_as_an_error(tiny, monkeypatch):
    fault = RuntimeError("the device is gone")

    async def fail(self, sampled):
        raise fault

    monkeypatch.setattr(Dispatcher, "__call__", fail)
    async with Engine.open(tiny, kv_cache_tokens=2048, max_requests=2) as engine:
        answers = await asyncio.gather(*(engine.generate(**SHORT) for _ in range(5)), return_exceptions=True)
        assert [(type(answer), answer.__cause__) for answer in answers] == [(EngineClosed, fault)] * 5
        with pytest.raises(EngineClosed, match="the device is gone"):
            engine.stats()


@pytest.fixture
def heavy(monkeypatch):
    """The runners (weights and cache) and tokenizers that are alive. Automatic collection is off."""
    alive = weakref.WeakSet()
    for kind in (Runner, Tokenizer):

        def watched(self, *arguments, _init=kind.__init__, **keywords):
            alive.add(self)
            _init(self, *arguments, **keywords)

        monkeypatch.setattr(kind, "__init__", watched)
    gc.disable()
    yield alive
    gc.enable()


async def test_closing_frees_the_model_whatever_callers_keep(tiny, heavy):
    async with Engine.open(tiny, kv_cache_tokens=2048) as engine:
        async with engine.stream(**SHORT) as finished:
            result = await finished.result()
        async with engine.stream(**ENDLESS) as left:
            await anext(left)
        cut_off = asyncio.gather(engine.generate(**ENDLESS), return_exceptions=True)
        await engine.generate(**SHORT, repetition_penalty=2)
        assert len(heavy) == 2
    assert isinstance((await cut_off)[0], EngineClosed)
    assert not heavy
    assert await finished.result() == result


async def test_closing_frees_the_model_after_a_fault(tiny, heavy, monkeypatch):
    async def fail(self, sampled):
        raise RuntimeError("the device is gone")

    monkeypatch.setattr(Dispatcher, "__call__", fail)
    async with Engine.open(tiny, kv_cache_tokens=2048) as engine:
        with pytest.raises(EngineClosed):
            await engine.generate(**SHORT)
        assert len(heavy) == 2
    gc.collect()  # An error and its traceback refer to each other.
    assert not heavy
    with pytest.raises(EngineClosed):
        engine.stats()


async def test_closing_answers_those_who_wait_behind_a_slow_admission(tiny):
    loop, begun, answered = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    class Slow(Gate):
        def start(self, prompt):
            loop.call_soon_threadsafe(begun.set)
            waited.append(answered.wait(60))

    waited = []
    async with Engine.open(tiny, kv_cache_tokens=2048, max_requests=1) as engine:
        slow = asyncio.create_task(engine.generate(**SHORT, logits_processors=[Slow()]))
        behind = asyncio.create_task(engine.generate(**SHORT))
        behind.add_done_callback(lambda _: answered.set())
        await begun.wait()
    assert waited == [True]
    answers = await asyncio.gather(slow, behind, return_exceptions=True)
    assert [type(answer) for answer in answers] == [EngineClosed] * 2


@pytest.mark.parametrize("phase", ["files", "weights", "warm-up", "open"])
async def test_a_cancelled_engine_leaves_no_thread_or_task(tiny, phase):
    def ours():
        threads = {thread for thread in threading.enumerate() if thread.name.startswith("headrace")}
        return threads | asyncio.all_tasks()

    def progress(now, share):
        if now == phase:
            scope.cancel()

    before = ours()
    with anyio.CancelScope() as scope:
        async with Engine.open(tiny, kv_cache_tokens=2048, progress=progress) as engine:
            progress("open", 0)
            await engine.generate(**ENDLESS)
    assert scope.cancelled_caught
    assert ours() <= before
