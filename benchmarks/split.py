"""What splitting prefill from decode costs and gives. Each server is pinned to one core, so it needs Linux.

`split.py cost` times the hand-over of a long prompt. `split.py gaps [FLAG ...]` times the gaps between the
tokens of running streams while long prompts arrive: split, and on two whole servers with these flags.
"""

import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import cycle
from pathlib import Path

import numpy as np

from headrace.ops.grpc import Client

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG_PROMPT, PAIRS = 2048, 9
STREAMS, STREAM_PROMPT, STREAM_TOKENS = 8, 32, 256
ARRIVALS, PREFILL_SHARE = 6, 0.75  # Long prompts come so often that they keep this share of one core busy.
GREEDY = {"temperature": 0, "ignore_eos": True}


class Server:
    def __init__(self, process):
        self._events = []
        self._grown = asyncio.Event()
        self._reader = asyncio.create_task(self._read(process.stderr))

    async def event(self, name, **fields):
        wanted = (fields | {"event": name}).items()
        while not (found := [each for each in self._events if wanted <= each.items()]):
            if self._reader.done():
                raise SystemExit(f"a server has ended: {self._events[-1:]}")
            self._grown.clear()
            await self._grown.wait()
        return found[0]

    async def address(self):
        return (await self.event("grpc.listening"))["address"]

    async def _read(self, lines):
        async for line in lines:
            if line.startswith(b"{"):
                self._events.append(json.loads(line))
                self._grown.set()
        self._grown.set()


@asynccontextmanager
async def server(core, *flags):
    cpu = str(sorted(os.sched_getaffinity(0))[core])
    command = [Path(sys.executable).with_name("headrace"), "serve", MODEL, "--port", "0", "--grpc-port", "0"]
    process = await asyncio.create_subprocess_exec(
        "taskset", "-c", cpu, *command, *flags, stderr=subprocess.PIPE
    )
    try:
        yield Server(process)
    finally:
        process.kill()
        await process.wait()


@asynccontextmanager
async def split():
    async with (
        server(1, "--role", "decode") as decode,
        server(0, "--role", "prefill", "--decode-peer", await decode.address()) as prefill,
        Client.open(await prefill.address()) as client,
    ):
        await prefill.event("peer.connected")
        await prefill.event("server.ready")
        yield client, prefill, decode


@asynccontextmanager
async def unsplit(flags):
    async with server(0, *flags) as one, server(1, *flags) as other, AsyncExitStack() as stack:
        for each in (one, other):
            await each.event("server.ready")
        yield [await stack.enter_async_context(Client.open(await each.address())) for each in (one, other)]


def prompt(tokens):
    return random.choices(range(100, 49000), k=tokens)


async def first_token(client, tokens, **options):
    """Seconds. No prompt shares a block with another."""
    began = time.perf_counter()
    async with client.stream(prompt(LONG_PROMPT), max_new_tokens=tokens, **GREEDY, **options) as stream:
        await anext(stream)
        seconds = time.perf_counter() - began
        await stream.result()
    return seconds


async def cost():
    """A request for one token stays on the prefill server, and one for two is handed over."""
    async with split() as (client, prefill, decode):
        rows = []
        for pair in range(1 + PAIRS):  # The first warms up.
            order = (1, 2) if pair % 2 else (2, 1)
            seconds = {each: await first_token(client, each, request_id=f"{pair}-{each}") for each in order}
            sent = await prefill.event("request.handed_over", request_id=f"{pair}-2")
            there = await decode.event("request.finished", request_id=f"{pair}-2")
            rows.append(
                (seconds[1] * 1000, (seconds[2] - seconds[1]) * 1000, sent["handover_ms"], there["ttft_ms"])
            )
    whole, *parts = zip(*rows[1:], strict=True)
    alone = statistics.median(whole)
    print(f"{sent['sent_bytes']:,} bytes; medians of {PAIRS} pairs")
    print(f"first token, not handed over: {alone:.0f} ms")
    names = "added to the first token", "offer to last block sent", "offer to first token, on the peer"
    for name, values in zip(names, parts, strict=True):
        median = statistics.median(values)
        print(f"{name}: {median:.0f} ms, {median / alone:.1%} ({min(values):.0f} to {max(values):.0f} ms)")


async def keep_streaming(client, gaps):
    """Tokens that come in one update have gaps of 0 between them. The wait for a first token is no gap."""
    while True:
        async with client.stream(prompt(STREAM_PROMPT), max_new_tokens=STREAM_TOKENS, **GREEDY) as stream:
            await anext(stream)
            last = time.perf_counter()
            async for update in stream:
                before, last = last, time.perf_counter()
                gaps += [last - before] + [0] * (len(update.token_ids) - 1)


async def under_load(name, clients, interval):
    gaps, turns, arrivals = [], cycle(clients), []
    streams = [asyncio.create_task(keep_streaming(next(turns), gaps)) for _ in range(STREAMS)]
    await asyncio.sleep(2)
    gaps.clear()
    began = time.perf_counter()
    for _ in range(ARRIVALS):
        arrivals.append(asyncio.create_task(first_token(next(turns), 16)))
        await asyncio.sleep(interval)
    waits, seconds = await asyncio.gather(*arrivals), time.perf_counter() - began
    for stream in streams:
        assert stream.cancel(), stream.exception()
    await asyncio.wait(streams)
    shares = 50, 99, 99.9, 100
    ranks = zip(shares, np.percentile(gaps, shares) * 1000, strict=True)
    print(f"{name}: gaps of {', '.join(f'{value:.0f} ms at {share}%' for share, value in ranks)}")
    print(
        f"  {len(gaps) / seconds:.0f} streamed tokens/s; a long prompt waits {statistics.median(waits):.2f} s"
    )


async def gaps(*flags):
    async with split() as (client, *_):
        interval = min([await first_token(client, 2) for _ in range(2)]) / PREFILL_SHARE
        print(f"a long prompt every {interval:.1f} s")
        await under_load("split", [client], interval)
    async with unsplit(flags) as clients:
        await under_load(" ".join(["two whole servers", *flags]), clients, interval)


if __name__ == "__main__":
    if sys.argv[1:2] not in (["cost"], ["gaps"]):
        raise SystemExit(__doc__)
    random.seed(0)
    asyncio.run(cost() if sys.argv[1] == "cost" else gaps(*sys.argv[2:]))
