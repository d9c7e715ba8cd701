"""Loads a catalog of ten million three-token items, and times requests with and without it.

Reads peak memory from /proc, so it needs Linux.
"""

import asyncio
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from headrace.pipeline import Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ITEMS, CODES = 10_000_000, 8192  # Each of an item's three tokens has a codebook of its own.
PROMPT = list(range(100, 108))  # Short, so that it hides little of a step's cost.
SECONDS_PER_LOAD = 20
LOADS = {
    "one stream": {},
    "n=32": {"num_return_sequences": 32},
    "64 beams": {"num_beams": 64, "num_return_sequences": 64},
    "256 beams": {"num_beams": 256, "num_return_sequences": 256},
}


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


async def load(engine, file):
    np.save(file, np.random.default_rng(0).integers(CODES, size=(ITEMS, 3)) + CODES * np.arange(1, 4))
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.  # noqa: ASYNC240
    before, start = megabytes("VmRSS"), time.perf_counter()
    await engine.set_catalog("items", file)
    peak, kept = megabytes("VmHWM") - before, megabytes("VmRSS") - before
    print(f"load: {time.perf_counter() - start:.1f} s, {peak:.0f} MB at the peak, {kept:.0f} MB kept")


async def compare(engine, name, options):
    async def seconds(**more):
        start = time.perf_counter()
        await engine.generate(PROMPT, max_new_tokens=3, ignore_eos=True, **options, **more)
        return time.perf_counter() - start

    pairs, end = [], time.perf_counter() + SECONDS_PER_LOAD
    while time.perf_counter() < end:
        pairs.append((await seconds(), await seconds(catalog="items")))
    added = statistics.median(ours / plain - 1 for plain, ours in pairs)
    plain = statistics.median(plain for plain, _ in pairs)
    print(f"{name}: {plain * 1000:.1f} ms without, {added:+.1%} with the catalog ({len(pairs)} pairs)")


async def main():
    async with Engine.open(MODEL) as engine:
        with tempfile.TemporaryDirectory() as folder:
            await load(engine, Path(folder, "items.npy"))
        for name, options in LOADS.items():
            await compare(engine, name, options)


if __name__ == "__main__":
    asyncio.run(main())
