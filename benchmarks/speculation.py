"""Token rates with each drafter against none, on real text, and the draft model's acceptance.

    python benchmarks/speculation.py [ngram | draft | acceptance]...

Each pair of runs is back to back, and the median of the pairs' ratios is printed.
"""

import asyncio
import statistics
import sys
import time
from unittest.mock import patch

from headrace.pipeline import Engine
from headrace.stages.decoding.speculative.budget import DraftBudget

MODEL, DRAFT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
MISSPELT = (
    "The old mill stands where the river bends towards the village. Every morning the miller opens the "
    "sluice, and the water runs down a narrow chanel to the wheel. The wheel turns a shaft, the shaft turns "
    "the stones, and the stones grind the wheat into flour. In the spring the river is high and the work is "
    "easy, but in late summer there is barely enuogh water to move the wheel at all. Then the miller waits "
    "for rain, mends his sacks and sharpens the stones for the autumn harvest."
)
REPEATING = [f"Correct the spelling in this text, and give only the corrected text.\n\n{MISSPELT}"]
OPEN_ENDED = [
    "Write a short story about a lighthouse keeper.",
    "Explain how vaccines work.",
    "What should I cook tonight? I have rice, eggs and spinach.",
    "Write a Python function that merges two sorted lists, and explain it.",
]


async def answer(engine, questions, **options):
    """Seconds for the answers, one after another."""
    started = time.perf_counter()
    for question in questions:
        await engine.generate([{"role": "user", "content": question}], reuse_cache=False, seed=0, **options)
    return time.perf_counter() - started


async def compare(speculate, cases):
    async with Engine.open(MODEL) as plain, Engine.open(MODEL, speculate=speculate) as drafting:
        for name, questions, options in cases:
            before = drafting.stats()
            ratios = [
                await answer(plain, [question], **options) / await answer(drafting, [question], **options)
                for question in questions
            ]
            after = drafting.stats()
            accepted, drafted = (
                after.accepted_tokens - before.accepted_tokens,
                after.drafted_tokens - before.drafted_tokens,
            )
            speedup = statistics.median(ratios)
            print(f"{speculate}, {name}: {speedup:.2f}x, {accepted} of {drafted} drafts accepted")


async def acceptance():
    with patch.object(
        DraftBudget, "depth", return_value=(1, 1.0)
    ):  # One draft at every step, whatever it costs.
        async with Engine.open(MODEL, speculate=DRAFT_MODEL) as engine:
            options = {"temperature": 0.8, "max_new_tokens": 128, "num_return_sequences": 4}
            await asyncio.gather(*(answer(engine, [question], **options) for question in OPEN_ENDED))
            stats = engine.stats()
    print(
        f"first drafts accepted: {stats.accepted_tokens / stats.drafted_tokens:.1%} of {stats.drafted_tokens}"
    )


async def main(parts):
    greedy, sampled = {"temperature": 0, "max_new_tokens": 128}, {"temperature": 0.8, "max_new_tokens": 64}
    hopeless = ("at temperature 5", OPEN_ENDED, sampled | {"temperature": 5})
    if "ngram" in parts:
        await compare(
            "ngram", [("spelling", REPEATING * 3, greedy), ("open-ended", OPEN_ENDED, sampled), hopeless]
        )
    if "draft" in parts:
        await compare(
            DRAFT_MODEL, [hopeless, ("open-ended", OPEN_ENDED, sampled), ("spelling", REPEATING * 2, greedy)]
        )
    if "acceptance" in parts:
        await acceptance()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or ["ngram", "draft", "acceptance"]))
