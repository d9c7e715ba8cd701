"""What an embedded engine logs and counts."""

import asyncio
import logging

import pytest
import structlog

from headrace.pipeline import Engine, EngineClosed, InvalidRequest, RequestFailed, RequestTimeout
from headrace.stages.dispatcher import Dispatcher
from support.processors import AtPosition, raising
from support.sameness import until_idle
from support.steering import Gate

PROMPT = "a secret that is longer than a block"
FORCED = {"max_new_tokens": 7, "ignore_eos": True}


@pytest.fixture
def events(caplog):
    caplog.set_level(logging.DEBUG, "headrace")
    return lambda start: [each for each in caplog.records if getattr(each, "event", "").startswith(start)]


@pytest.mark.parametrize(("options", "gaps"), [({"num_return_sequences": 3}, 18), ({"num_beams": 3}, 0)])
async def test_a_finished_request_is_logged_as_its_result_has_it(engine, events, caplog, options, gaps):
    await engine.generate(PROMPT, max_new_tokens=1)
    result = await engine.generate(PROMPT, request_id="second", **FORCED, **options)
    (_, line), usage = events("request."), result.usage
    assert (line.event, line.request_id, line.finish_reason) == ("request.finished", "second", "length")
    assert (line.prompt_tokens, line.cached_tokens) == (usage.prompt_tokens, usage.cached_tokens) == (36, 32)
    assert line.output_tokens == usage.output_tokens
    assert 0 < line.queue_ms < line.ttft_ms <= line.total_ms
    assert "secret" not in caplog.text

    latencies = engine.stats().latencies
    counts = {name: sum(histogram.counts) for name, histogram in latencies.items()}
    assert counts == {"queue": 2, "first_token": 2, "between_tokens": gaps, "total": 2}
    logged = sum(each.ttft_ms for each in events("request."))
    assert latencies["first_token"].seconds * 1000 == pytest.approx(logged, abs=0.002)


async def test_each_request_that_is_taken_ends_in_one_event(engine, events):
    async with engine.stream(PROMPT, request_id="left", ignore_eos=True) as updates:
        await anext(updates)
    cancelled = asyncio.create_task(engine.generate(PROMPT, request_id="cancelled in admission"))
    await asyncio.sleep(0)
    cancelled.cancel()
    await asyncio.wait([cancelled])
    with pytest.raises(RequestFailed):
        await engine.generate(
            PROMPT, request_id="bad", logits_processors=[AtPosition(0, raising(KeyError()))]
        )
    with Gate() as gate, pytest.raises(RequestTimeout):
        await engine.generate(PROMPT, request_id="late", logits_processors=[gate], timeout=0.01)
    with pytest.raises(InvalidRequest):
        await engine.generate([-1], request_id="refused")
    assert [(each.request_id, each.event, each.levelname) for each in events("request.")] == [
        ("left", "request.aborted", "INFO"),
        ("cancelled in admission", "request.aborted", "INFO"),
        ("bad", "request.failed", "ERROR"),
        ("late", "request.failed", "WARNING"),
    ]
    assert "KeyError" in events("request.failed")[0].exception
    assert engine.stats().requests_ended == {"finished": 0, "aborted": 2, "failed": 2}


async def test_the_steps_events_add_up_to_the_totals(engine, events):
    await asyncio.gather(*(engine.generate(PROMPT * n, num_return_sequences=n, **FORCED) for n in (1, 2, 20)))
    stats, steps = await until_idle(engine), events("step.settled")
    assert [each.step for each in steps] == list(range(stats.stages["scheduler"].steps))
    assert sum(each.tokens for each in steps) == stats.computed_tokens
    assert sum(each.rows for each in steps) == stats.computed_rows


async def test_stats_are_logged_only_while_there_is_work(tiny, events):
    async def intervals():
        for _ in range(3):
            await asyncio.sleep(0.01)  # The loop runs timers in order, so the engine's has run before this.

    async with Engine.open(tiny, kv_cache_tokens=160, stats_seconds=0.01) as engine:
        await intervals()
        assert not events("engine.stats")
        with Gate() as gate:
            running = asyncio.create_task(engine.generate(PROMPT, logits_processors=[gate], **FORCED))
            await gate.reached.wait()
            await intervals()
            line = events("engine.stats")[-1]
            assert (line.requests_running, line.cache_use, line.steps_per_s) == (1, 0.3, 0)
            assert line.queue_depth.keys() == line.stage_ms.keys() == engine.stats().stages.keys()
        await running
        await until_idle(engine)
        await intervals()
        lines = events("engine.stats")
        assert any(each.output_tokens_per_s for each in lines)
        await intervals()
        assert events("engine.stats") == lines


async def test_a_fault_is_logged_once_with_its_traceback(tiny, events, monkeypatch):
    monkeypatch.setattr(Dispatcher, "__call__", raising(RuntimeError("the device is gone")))
    async with Engine.open(tiny, kv_cache_tokens=160) as engine:
        with pytest.raises(EngineClosed):
            await engine.generate(PROMPT)
    assert [each.event for each in events("") if hasattr(each, "exception")] == ["engine.failed"]
    assert "the device is gone" in events("request.failed")[0].error


async def test_a_host_with_structlog_gets_the_events_there_with_content_if_it_asks(tiny, events):
    structlog.configure(processors=[capture := structlog.testing.LogCapture()])
    try:
        async with Engine.open(tiny, kv_cache_tokens=160, log_content=True, stats_seconds=3600) as engine:
            result = await engine.generate(PROMPT, **FORCED)
    finally:
        structlog.reset_defaults()
    ready, finished = (each for each in capture.entries if each["log_level"] == "info")
    assert (ready["event"], ready["kernels"], ready["kv_cache_tokens"]) == ("engine.ready", "native", 160)
    assert ready["system_fingerprint"] == result.system_fingerprint is not None
    assert (finished["prompt"], finished["outputs"]) == (PROMPT, [result.sequences[0].text])
    assert not events("")
