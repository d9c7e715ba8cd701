"""Times prompts with 64 supplied vectors against the plain ones, in alternating order."""

import asyncio
import statistics
import time

import numpy as np

from headrace.pipeline import Engine, InputEmbedding

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VECTORS = 64
SECONDS_PER_LOAD = 6
LOADS = {  # The prompt's tokens, and the vectors in each span.
    "64 tokens, one span": (64, 64),
    "128 tokens, 64 spans": (128, 1),
    "256 tokens, one span": (256, 64),
}


async def compare(engine, name, length, rows):
    random = np.random.default_rng(0)

    async def seconds(supplied):
        # New tokens and vectors each time: the cache's keys are paid for, and nothing is reused.
        prompt = random.integers(engine.info.vocab_size, size=length).tolist()
        vectors = random.standard_normal((VECTORS // rows, rows, engine.info.hidden_size), np.float32) / 10
        stride = length // len(vectors)
        start = time.perf_counter()
        spans = [InputEmbedding(i * stride, span) for i, span in enumerate(vectors)] if supplied else []
        await engine.generate(prompt, input_embeddings=spans, max_new_tokens=1)
        return time.perf_counter() - start

    pairs, end = [], time.perf_counter() + SECONDS_PER_LOAD
    while time.perf_counter() < end:
        order = (False, True) if len(pairs) % 2 else (True, False)
        pairs.append({supplied: await seconds(supplied) for supplied in order})
    added = statistics.median(pair[True] / pair[False] - 1 for pair in pairs)
    plain = statistics.median(pair[False] for pair in pairs)
    print(f"{name}: {plain * 1000:.1f} ms plain, {added:+.1%} with vectors ({len(pairs)} pairs)")


async def main():
    async with Engine.open(MODEL) as engine:
        for name, (length, rows) in LOADS.items():
            await compare(engine, name, length, rows)


if __name__ == "__main__":
    asyncio.run(main())
