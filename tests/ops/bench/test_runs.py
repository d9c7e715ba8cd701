import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Stub

from headrace.ops.bench import report
from headrace.ops.bench.driver import Driver, Reply, Round
from headrace.ops.bench.embedded import EngineTarget
from headrace.ops.bench.load import BenchError, Lengths, Load
from headrace.ops.bench.remote import ServerTarget
from support.checkpoints import VOCAB_SIZE
from support.commands import PATIENCE, run

LOAD = Load(requests=5, prompt_tokens=Lengths(3, 40), output_tokens=Lengths(2, 6), clients=2)
ONE = Load(requests=1, prompt_tokens=Lengths(4, 4), output_tokens=Lengths(3, 3))
USAGE = {"choices": [], "usage": {"prompt_tokens": 4, "completion_tokens": 3}}


async def measured(target, load, patience=PATIENCE):
    return report.summarise({}, load, [await Driver(target, patience).run(load)])


@asynccontextmanager
async def stub(answer):
    app = web.Application()
    app.router.add_route("*", "/v1/{route:.*}", answer)
    async with Stub(app, host="127.0.0.1") as server:
        yield str(server.make_url(""))


def events(*messages):
    text = "".join(f"data: {json.dumps(message)}\n\n" for message in messages)
    return web.Response(text=text, content_type="text/event-stream")


def piece(finish_reason=None, index=0):
    return {"choices": [{"index": index, "text": "a", "finish_reason": finish_reason}]}


@pytest.mark.parametrize(
    "change",
    [
        {"shared_tokens": 32},
        {"n": 3, "temperature": 0.8, "top_k": 50, "top_p": 0.9},
        {"beams": 4},
        {"stream": False, "clients": None, "rate": 1000},
    ],
)
async def test_both_targets_count_what_the_load_asks_for(change, engine, server):
    load = replace(LOAD, **change)
    requests = load.draw(VOCAB_SIZE)
    async with ServerTarget.open(server.url, None, None, VOCAB_SIZE) as remote:
        for target in (remote, EngineTarget(engine, 30000)):
            found = await measured(target, load)
            assert found["outcomes"] == {"complete": 5, "short": 0, "failed": 0}
            assert found["totals"] == {
                "requests": 5,
                "prompt_tokens": sum(len(each.prompt) for each in requests),
                "cached_tokens": 4 * load.shared_tokens,
                "output_tokens": sum(each.output_tokens for each in requests) * load.sequences,
            }
            assert (found["latency_ms"]["first_token"] is not None) == load.streamed


@pytest.mark.parametrize("form", ["text", "chat"])
async def test_words_reach_both_targets(form, engine, server):
    async with ServerTarget.open(f"{server.url}/v1/", None, None, VOCAB_SIZE) as remote:
        for target in (remote, EngineTarget(engine, 30000)):
            assert (await measured(target, replace(ONE, form=form)))["outcomes"]["complete"] == 1


def test_a_seed_repeats_lengths_and_times_but_not_prompts():
    load = replace(LOAD, requests=2000, clients=None, rate=50, shared_tokens=20)
    first, second = load.draw(1000), load.draw(1000)
    shapes = [
        [(len(each.prompt), each.output_tokens, each.due) for each in drawn] for drawn in (first, second)
    ]
    assert shapes[0] == shapes[1]
    assert len({tuple(each.prompt[:20]) for each in first + second}) == 2
    assert {len(each.prompt) - 20 for each in first} == set(range(3, 41))
    assert first[-1].due == pytest.approx(2000 / 50, rel=0.1)


async def test_as_many_requests_are_in_progress_as_there_are_clients():
    class Counting:
        vocabulary, now, most = 100, 0, 0

        async def send(self, load, request, reply):
            self.now += 1
            self.most = max(self.most, self.now)
            await asyncio.sleep(0)
            self.now -= 1

    await Driver(target := Counting(), PATIENCE).run(replace(LOAD, requests=20, clients=3))
    assert target.most == 3


def test_latencies_are_those_of_each_sequence_and_leave_failures_out():
    chunks = {0: [11, 12, 15], 1: [11.5, 13.5, 15]}
    good = Reply(wanted_tokens=6, sent=10, ended=15, chunks=chunks, output_tokens=6)
    bad = Reply(wanted_tokens=6, sent=10, ended=20, chunks={0: [19]}, error="lost")
    load, rounds = replace(ONE, n=2), [Round(10, [good, bad])]
    assert report.latencies(load, rounds) == {
        "first_token": [1000],
        "between_tokens": [1000, 3000, 2000, 1500],
        "mean_per_token": [2000],
        "whole_request": [5000],
    }
    found = report.summarise({}, load, rounds)
    assert (found["per_second"]["output_tokens"], found["latency_ms"]["between_tokens"]["p50"]) == (0.6, 1500)


@pytest.mark.parametrize(
    ("response", "n", "outcome", "error"),
    [
        (lambda: events(piece(), piece("length"), USAGE), 1, "complete", ""),
        (lambda: events(piece("length"), piece("length", 1), USAGE), 2, "complete", ""),
        (lambda: events(piece("length"), piece("stop", 1), USAGE), 2, "short", ""),
        (lambda: events(piece("length"), USAGE), 2, "failed", "1 of 2 choices"),
        (lambda: events(piece()), 1, "failed", "0 of 1 choices"),
        (lambda: events(piece("length")), 1, "failed", "no usage"),
        (lambda: events(piece(), {"error": {"message": "on fire"}}), 1, "failed", "on fire"),
        (lambda: web.Response(text="<html>"), 1, "failed", "<html>"),
        (lambda: web.Response(status=429, text="\x1b[2Jlater"), 1, "failed", r"HTTP 429: \x1b[2Jlater"),
    ],
)
async def test_a_bad_reply_is_counted_and_shown(response, n, outcome, error):
    async def answer(request):
        return response()

    async with stub(answer) as url, ServerTarget.open(url, "m", None, 100) as remote:
        found = await measured(remote, replace(ONE, n=n))
    shown = "\n".join(report.lines(found))
    assert f"1 {outcome}" in shown
    assert error in shown


async def test_a_reply_that_never_comes_has_failed():
    class Silent:
        vocabulary = 100

        async def send(self, load, request, reply):
            await asyncio.Event().wait()

    assert "--timeout" in (await measured(Silent(), ONE, patience=0))["requests"][0]["error"]
    with pytest.raises(BenchError, match="warm-up"):
        await Driver(Silent(), 0).warm_up(ONE)


@pytest.mark.parametrize(
    "change",
    [
        {"rate": 1},
        {"beams": 2, "n": 2},
        {"clients": None, "rate": 0},
        {"clients": None, "rate": float("inf")},
        {"top_k": 5},
        {"top_p": 0.9},
    ],
)
def test_a_load_that_contradicts_itself_is_refused(change):
    with pytest.raises(BenchError):
        replace(LOAD, **change)


async def test_the_command_sends_its_key_and_fails_on_short_replies():
    async def answer(request):
        if request.headers.get("Authorization") != "Bearer secret":
            return web.Response(status=401)
        if request.method == "GET":
            return web.json_response({"data": [{"id": "m"}]})
        return events(piece("stop"), USAGE)

    async with stub(answer) as url:
        done = await asyncio.to_thread(run, "bench", "--url", url, "--api-key", "secret", "--requests", 2)
    assert (done.returncode, done.stdout.splitlines()[0]) == (1, "Requests: 0 complete, 2 short, 0 failed")


def test_the_command_in_process_writes_its_figures_and_a_plot(tiny, tmp_path):
    files = "--json", tmp_path / "run.json", "--plot", tmp_path / "run.svg"
    load = "--requests", 3, "--rounds", 2, "--prompt-tokens", "8-20", "--output-tokens", 4, "-n", 2
    done = run("bench", tiny, "--kv-cache-tokens", 1024, *load, *files)
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "run.json").read_text())
    assert done.stdout.splitlines() == list(report.lines(found))
    assert (found["totals"]["output_tokens"], found["target"]["kv_cache_tokens"]) == (2 * 3 * 4 * 2, 1024)
    assert found["limit"]["share"] > 0
    assert "6 complete" in (tmp_path / "run.svg").read_text()
