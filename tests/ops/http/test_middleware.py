"""The middleware and the lifecycle around the real app, without a process or a socket."""

import asyncio
import logging
from contextlib import asynccontextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from headrace.models.loading.weights import Weights
from headrace.ops.http.app import create_app
from headrace.ops.http.middleware import AccessMiddleware
from headrace.ops.server.access import AccessControl
from headrace.ops.server.lifecycle import EngineBackend, EngineLifecycle
from headrace.pipeline import Engine, EngineClosed, InvalidRequest, LoadError
from headrace.pipeline.text.tokenizer import Tokenizer
from headrace.stages.dispatcher import Dispatcher
from support.processors import raising
from support.sameness import until_idle
from support.waiting import held, until

BODY = {"prompt": "Hello, and more than a block", "max_tokens": 5, "ignore_eos": True}
ROUTES = ("/health", "/ready", "/v1/models", "/metrics")


class Service:
    def __init__(self, lifecycle=None, **options):
        self.lifecycle = lifecycle or EngineLifecycle()
        transport = httpx.ASGITransport(AccessMiddleware(AccessControl(self.lifecycle, **options)))
        self.client = httpx.AsyncClient(transport=transport, base_url="http://localhost")

    @asynccontextmanager
    async def serving(self, engine, app=None):
        backend = EngineBackend(engine, app or create_app(engine, admin_key="admin"))
        self.task = asyncio.create_task(self.lifecycle.serve(backend))
        await asyncio.sleep(0)
        try:
            yield self
        finally:
            self.task.cancel()

    async def statuses(self):
        return [(await self.client.get(route)).status_code for route in ROUTES]

    async def complete(self, headers=None, **fields):
        return await self.client.post("/v1/completions", json=BODY | fields, headers=headers)

    async def metrics(self):
        families = text_string_to_metric_families((await self.client.get("/metrics")).text)
        return {(each.name, *each.labels.values()): each.value for one in families for each in one.samples}


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "headrace")
    return lambda: [each for each in caplog.records if getattr(each, "event", "").startswith("request.")]


async def test_probes_follow_the_lifecycle_and_a_drain_waits_for_running_requests(engine):
    service = Service()
    assert await service.statuses() == [200, 503, 503, 200]
    async with service.serving(engine):
        assert await service.statuses() == [200, 200, 200, 200]
        async with held(engine):
            running = asyncio.create_task(service.complete())
            await until(lambda: engine.stats().requests_running + engine.stats().requests_waiting == 2)
            service.lifecycle.stop()
            assert await service.statuses() == [200, 503, 503, 200]
            late = await service.complete()
            assert (late.status_code, late.headers["retry-after"]) == (503, "1")
            assert "shutting down" in late.json()["error"]["message"]
            assert not service.task.done()
        await service.task
        assert running.done()
        assert running.result().json()["usage"]["completion_tokens"] == 5


@pytest.mark.parametrize(("grace_seconds", "signals"), [(0, 1), (3600, 2)])
async def test_a_drain_ends_with_its_grace_or_a_second_signal(engine, grace_seconds, signals):
    async with Service(EngineLifecycle(grace_seconds=grace_seconds)).serving(engine) as service:
        with service.lifecycle.request():
            for _ in range(signals):
                service.lifecycle.stop()
            assert await asyncio.wait_for(service.task, 60) is None


async def test_health_fails_while_a_step_is_stuck(engine):
    async with Service(EngineLifecycle(stuck_seconds=0)).serving(engine) as service:
        async with held(engine):
            assert await service.statuses() == [503, 503, 200, 200]
            assert "stuck" in (await service.client.get("/health")).text
        await until_idle(engine)
        assert await service.statuses() == [200] * 4


async def test_health_fails_while_the_weights_are_half_loaded(tiny, engine, monkeypatch):
    async with Service().serving(engine) as service:
        with monkeypatch.context() as patch:
            patch.setattr(Weights, "fill", raising(MemoryError()))
            with pytest.raises(LoadError):
                await engine.update_weights(tiny)
        assert await service.statuses() == [503, 503, 200, 200]
        await engine.update_weights(tiny)
        assert await service.statuses() == [200] * 4


async def test_a_dead_stage_fails_health_and_ends_the_lifecycle(tiny, monkeypatch):
    monkeypatch.setattr(Dispatcher, "__call__", raising(RuntimeError("the device is gone")))
    async with Engine.open(tiny, kv_cache_tokens=160) as engine, Service().serving(engine) as service:
        assert (await service.complete()).status_code == 503
        assert (await service.statuses())[:2] == [503, 503]
        assert (await service.metrics())["headrace_ready",] == 0
        with pytest.raises(EngineClosed, match="the device is gone"):
            await service.task


async def test_the_key_guards_all_but_the_probes_and_is_no_admin_key(engine, caplog):
    async with Service(api_key="sesame", admin_key="admin").serving(engine) as service:
        assert await service.statuses() == [200, 200, 401, 200]
        for path in ("/openapi.json", "/v1/catalogs", "/nowhere", "/health/", "/metrics/more"):
            assert (await service.client.get(path)).status_code == 401
        expected = {  # For a completion, and for putting a catalog.
            b"Bearer sesame": (200, 401),
            b"bearer admin": (200, 200),
            b"Bearer sesam": (401, 401),
            b"Basic sesame": (401, 401),
            b"Bearer \xff": (401, 401),
            b"Bearer": (401, 401),
        }
        for authorization, statuses in expected.items():
            headers = {"Authorization": authorization}
            put = await service.client.put("/v1/catalogs/a", json={"items": ["b"]}, headers=headers)
            assert ((await service.complete(headers)).status_code, put.status_code) == statuses
    assert "sesam" not in caplog.text


@pytest.mark.parametrize("given", [b"trace 1/a", None, b"", b"x" * 201, b"\x1b[2J", b"\xff"])
async def test_a_requests_id_is_taken_or_made_and_then_returned_and_logged(engine, logged, given):
    async with Service().serving(engine) as service:
        reply = await service.complete({} if given is None else {"X-Request-Id": given})
    returned = reply.headers["x-request-id"]
    assert returned == "trace 1/a" if given == b"trace 1/a" else len(bytes.fromhex(returned)) == 16
    assert [(each.event, each.request_id) for each in logged()] == [("request.finished", returned)]


async def test_each_refusal_is_logged_and_counted_once_and_no_probe_is(engine, logged):
    service = Service()
    replies = [await service.complete()]
    await service.client.get("/ready")
    async with service.serving(engine):
        replies += [
            await service.complete(temperature=-1),
            await service.complete(prompt="x" * 2000, stream=True),
            await service.client.post("/v1/completions", content=b"{"),
            await service.client.get("/nowhere"),
            await service.client.get("/v1/completions"),
        ]
        metrics = await service.metrics()
    assert [reply.status_code for reply in replies] == [503, 400, 400, 400, 404, 405]
    assert [(each.event, each.request_id, each.status, each.error) for each in logged()] == [
        ("request.rejected", each.headers["x-request-id"], each.status_code, each.json()["error"]["message"])
        for each in replies
    ]
    assert metrics["headrace_requests_rejected_total", "400"] == 3


@pytest.mark.parametrize("log_content", [False, True])
async def test_what_a_refusal_quotes_of_a_prompt_is_content(engine, logged, monkeypatch, log_content):
    monkeypatch.setattr(Tokenizer, "encode", raising(InvalidRequest("can't read 'a secret' here", "prompt")))
    async with Service(log_content=log_content).serving(engine) as service:
        assert "a secret" in (await service.complete()).text
    assert logged()[0].error == f"can't read '{'a secret' if log_content else '...'}' here"


async def test_a_bug_in_the_app_is_a_500_and_one_event_with_its_traceback(engine, logged):
    async with Service().serving(engine, raising(KeyError("bug"))) as service:
        reply = await service.complete()
    assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
    (line,) = logged()
    assert (line.event, line.request_id) == ("request.failed", reply.headers["x-request-id"])
    assert "KeyError: 'bug'" in line.exception


async def test_the_metrics_add_up_to_the_replies(engine):
    async with Service().serving(engine) as service:
        usages = [(await service.complete(n=n)).json()["usage"] for n in (1, 3)]
        stats = await until_idle(engine)
        metrics = await service.metrics()
    assert all(name.startswith("headrace_") for name, *_ in metrics)
    output, prompt = (sum(each[name] for each in usages) for name in ("completion_tokens", "prompt_tokens"))
    expected = {
        ("output_tokens_total",): output,
        ("prompt_tokens_total",): prompt,
        ("cache_hit_ratio",): usages[1]["prompt_tokens_details"]["cached_tokens"] / prompt,
        ("requests_total", "finished"): 2,
        ("time_to_first_token_seconds_count",): 2,
        ("time_between_tokens_seconds_bucket", "+Inf"): output - 4,
        ("cache_blocks", "cached"): stats.blocks_cached,
        ("stage_busy_seconds_total", "forward"): stats.stages["forward"].seconds,
    }
    assert {key: metrics[f"headrace_{key[0]}", *key[1:]] for key in expected} == expected
