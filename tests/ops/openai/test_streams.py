"""Streams that stall, fail or lose their reader. The test is the ASGI host, and so decides when."""

import asyncio
import json

import pytest

from headrace.ops.http.app import create_app
from headrace.pipeline import Engine, RequestTimeout
from support.replies import events
from support.sameness import until_idle

LONG = {"max_tokens": 1000, "ignore_eos": True, "stream": True}


class Call:
    """A request whose reader stalls at the first event, until it resumes or leaves."""

    def __init__(self, engine, fields):
        self.stalled, self.resumed, self.left = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.state = {}
        self._unsent = [{"type": "http.request", "body": json.dumps(fields).encode()}]
        self._body = b""
        scope = {
            "type": "http",
            "method": "POST",
            "path": "/v1/completions",
            "headers": [],
            "query_string": b"",
        }
        self.task = asyncio.create_task(
            create_app(engine)(scope | {"state": self.state}, self._receive, self._send)
        )

    async def resume(self):
        self.resumed.set()
        await self.task
        return events(self._body)

    async def _receive(self):
        if self._unsent:
            return self._unsent.pop()
        await self.left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        if message["type"] == "http.response.body":
            self._body += message["body"]
            self.stalled.set()
            await self.resumed.wait()


async def test_a_reader_that_pauses_holds_nothing_up_and_misses_nothing(engine):
    call = Call(engine, LONG | {"prompt": ["Hi", "Ho"], "n": 2, "seed": 1, "max_tokens": 100})
    await call.stalled.wait()
    assert (await until_idle(engine)).output_tokens == 400
    *chunks, done = await call.resume()
    texts = [""] * 4
    for (choice,) in (chunk["choices"] for chunk in chunks):
        texts[choice["index"]] += choice["text"]
    options = {"num_return_sequences": 2, "seed": 1, "max_new_tokens": 100, "ignore_eos": True}
    expected = [
        each.text for prompt in ("Hi", "Ho") for each in (await engine.generate(prompt, **options)).sequences
    ]
    assert (texts, done) == (expected, "[DONE]")
    assert len(chunks) <= 8


async def test_a_reader_that_leaves_frees_every_prompt(engine):
    call = Call(engine, LONG | {"prompt": ["a", "b", "c"], "n": 2})
    await call.stalled.wait()
    call.left.set()
    await call.task
    assert (await until_idle(engine)).output_tokens < 1000


async def test_one_bad_prompt_frees_those_before_it(engine, app):
    response = await app.post("/v1/completions", json=LONG | {"prompt": ["a", "b", ""]})
    assert response.status_code == 400
    assert (await until_idle(engine)).output_tokens < 1000


@pytest.mark.parametrize("prompt", ["Hi", ["Hi", "Ho"]])
async def test_a_failure_in_a_stream_is_its_last_event(engine, prompt, monkeypatch):
    call = Call(engine, LONG | {"prompt": prompt, "timeout": 3600, "stream_options": {"include_usage": True}})
    await call.stalled.wait()
    loop = asyncio.get_running_loop()
    monkeypatch.setattr(loop, "time", lambda now=loop.time: now() + 7200)
    *chunks, last = await call.resume()
    assert all(chunk["choices"][0]["finish_reason"] is None for chunk in chunks)
    assert "timeout" in last["error"]["message"]
    assert isinstance(call.state["error"], RequestTimeout)


async def test_a_list_may_be_longer_than_the_engine_takes_at_once(tiny):
    async with Engine.open(tiny, kv_cache_tokens=1024, max_requests=2) as engine:
        *chunks, done = await Call(
            engine, {"prompt": list("abcdefg"), "max_tokens": 1, "stream": True}
        ).resume()
    assert (sorted(chunk["choices"][0]["index"] for chunk in chunks), done) == (list(range(7)), "[DONE]")
