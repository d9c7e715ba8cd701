"""What streaming over HTTP costs: 32 clients of `headrace serve`, in turn with 32 of an embedded engine."""

import asyncio
import json
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

from headrace.pipeline import Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS, TOKENS, PAIRS = 32, 64, 8
OPTIONS = {"ignore_eos": True, "reuse_cache": False, "seed": 0}


def messages(client):
    return [{"role": "user", "content": f"Tell me story number {client}."}]


async def embedded(engine, client):
    async with engine.stream(messages(client), max_new_tokens=TOKENS, **OPTIONS) as updates:
        assert sum([len(update.token_ids) async for update in updates]) == TOKENS


class Reader(asyncio.Protocol):
    """Reads each event as it comes and parses none, since the client shares the cores with the server."""

    def __init__(self):
        self.received = bytearray()
        self.closed = asyncio.get_running_loop().create_future()

    def data_received(self, data):
        self.received += data

    def connection_lost(self, error):
        self.closed.set_result(None)


async def served(port, client):
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps({"messages": messages(client), "max_tokens": TOKENS} | streamed | OPTIONS)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    transport, reader = await asyncio.get_running_loop().create_connection(Reader, "127.0.0.1", port)
    transport.write(f"{head}\r\nConnection: close\r\n\r\n{body}".encode())
    await reader.closed
    if f'"completion_tokens":{TOKENS},'.encode() not in reader.received:
        raise ConnectionError(reader.received[-300:])


async def rate(client, target):
    started = time.perf_counter()
    await asyncio.gather(*(client(target, number) for number in range(CLIENTS)))
    return CLIENTS * TOKENS / (time.perf_counter() - started)


async def until_ready(server, port):
    while server.poll() is None:
        try:
            return await served(port, 0)
        except ConnectionError:
            await asyncio.sleep(0.2)
    raise SystemExit("the server did not start")


async def compare(server, port):
    async with Engine.open(MODEL) as engine:
        await until_ready(server, port)
        sides = [(embedded, engine), (served, port)]
        rates = {embedded: [], served: []}
        for _ in range(1 + PAIRS):  # The first pair pages the caches in.
            for client, target in sides:
                rates[client].append(await rate(client, target))
            sides.reverse()
    inside, outside = rates[embedded][1:], rates[served][1:]
    costs = [1 - over_http / own for own, over_http in zip(inside, outside, strict=True)]
    print(f"embedded: {statistics.median(inside):,.0f} tokens/s; HTTP: {statistics.median(outside):,.0f}")
    print(f"cost: {statistics.median(costs):.1%}, from {min(costs):.1%} to {max(costs):.1%} in {PAIRS} pairs")


def main():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("headrace"), "serve", MODEL, "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            asyncio.run(compare(server, port))
        finally:
            server.kill()


if __name__ == "__main__":
    main()
