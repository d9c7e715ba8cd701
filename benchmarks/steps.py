"""How a step's cost grows: the host's work with the number of streams, and a search's time with its width."""

import asyncio
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

from headrace.pipeline import Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 24


def prompt(length):
    return [random.randrange(1000, 30000) for _ in range(length)]


async def read(engine):
    async with engine.stream(prompt(16), max_new_tokens=NEW_TOKENS, ignore_eos=True, top_k=50) as updates:
        async for _ in updates:
            pass


def idle_share(trace):
    """Of the compute stream, from its first span to its last."""
    spans = [event for event in json.loads(trace.read_text()) if event.get("cat") == "compute stream"]
    return 1 - sum(span["dur"] for span in spans) / (spans[-1]["ts"] + spans[-1]["dur"] - spans[0]["ts"])


async def host_work(streams, trace):
    async with Engine.open(MODEL, trace=trace) as engine:
        started = time.thread_time()
        await asyncio.gather(*(read(engine) for _ in range(streams)))
        each = (time.thread_time() - started) / (streams * NEW_TOKENS)
    print(f"{streams} streams: idle {idle_share(trace):.1%}, {each * 1e6:.0f} µs of the event loop a token")


async def beam_round(engine, width, tokens):
    async def seconds(rounds):
        start = time.perf_counter()
        await engine.generate(tokens, num_beams=width, max_new_tokens=1 + rounds, ignore_eos=True)
        return time.perf_counter() - start

    await seconds(2)  # Caches the prompt, and touches the memory of the beams' blocks.
    each = statistics.median([(await seconds(2) - await seconds(0)) / 2 for _ in range(3)])
    print(f"{width} beams: {each * 1000:.0f} ms a round, {each / width * 1000:.2f} ms a beam")


async def main():
    with tempfile.TemporaryDirectory() as folder:
        for streams in (32, 320):
            await host_work(streams, Path(folder, "trace.json"))
    async with Engine.open(MODEL) as engine:
        tokens = prompt(512)
        for width in (64, 256, 1024):
            await beam_round(engine, width, tokens)


if __name__ == "__main__":
    asyncio.run(main())
