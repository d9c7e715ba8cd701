"""The event loop's processor time for a generated token, in an embedded engine and in `headrace serve`.

python benchmarks/event_loop.py [MODEL [LOAD...]]
"""

import asyncio
import json
import random
import socket
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from headrace.pipeline import Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, REPEATS = 32, 3
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "top_k": 50}


@dataclass(frozen=True)
class Load:
    clients: int
    tokens: int  # In each sequence.
    sequences: int = 1
    streamed: bool = False
    options: dict = field(default_factory=lambda: SAMPLED)


LOADS = {
    "whole": Load(32, 112),
    "streamed": Load(32, 112, streamed=True),
    "fanout": Load(2, 64, sequences=20),
    "single": Load(1, 256),
}


def prompt():
    return [random.randrange(1000, 30000) for _ in range(PROMPT_TOKENS)]


async def embedded(engine, load):
    lengths = {"max_new_tokens": load.tokens, "num_return_sequences": load.sequences, "ignore_eos": True}
    async with engine.stream(prompt(), **lengths, **load.options) as stream:
        if load.streamed:
            async for _ in stream:
                pass
        assert (await stream.result()).usage.output_tokens == load.tokens * load.sequences


async def served(port, load):
    fields = {"prompt": prompt(), "max_tokens": load.tokens, "n": load.sequences, "ignore_eos": True}
    if load.streamed:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps(fields | load.options)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}\r\nConnection: close\r\n\r\n{body}".encode())
    reply = await reader.read()
    writer.close()
    if f'"completion_tokens":{load.tokens * load.sequences},'.encode() not in reply:
        raise ConnectionError(reply[-300:])


async def report(where, client, clock, names):
    for name in names:
        load, costs = LOADS[name], []
        for _ in range(REPEATS):
            started = clock()
            await asyncio.gather(*(client(load) for _ in range(load.clients)))
            costs.append((clock() - started) * 1e6 / (load.clients * load.sequences * load.tokens))
        spread = f"from {min(costs):.0f} to {max(costs):.0f}"
        print(f"{where}, {name}: {statistics.median(costs):.0f} µs a token, {spread}", flush=True)


def main_thread_time(server):
    """The server's event loop runs on its first thread."""
    thread = min(psutil.Process(server.pid).threads(), key=lambda thread: thread.id != server.pid)
    return thread.user_time + thread.system_time


async def measure_embedded(model, names):
    async with Engine.open(model) as engine:
        await embedded(engine, Load(1, 2))
        await report("embedded", partial(embedded, engine), time.thread_time, names)


async def measure_served(server, port, names):
    while server.poll() is None:
        try:
            await served(port, Load(1, 2))
        except ConnectionError:
            await asyncio.sleep(0.2)
        else:
            return await report("served", partial(served, port), partial(main_thread_time, server), names)
    raise SystemExit("the server did not start")


def main(model=MODEL, *names):
    asyncio.run(measure_embedded(model, names or LOADS))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("headrace"), "serve", model, "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            asyncio.run(measure_served(server, port, names or LOADS))
        finally:
            server.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
