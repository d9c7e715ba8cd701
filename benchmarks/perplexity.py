"""Perplexity with int8 weights against bfloat16, on the prose in some text files.

python benchmarks/perplexity.py MODEL FILE...
"""

import asyncio
import math
import sys
from pathlib import Path

from headrace.pipeline import Engine

PIECE = 3000  # Characters that are scored together.


async def perplexity(model, pieces, **settings):
    async with Engine.open(model, **settings) as engine:
        results = await asyncio.gather(
            *(engine.generate(piece, max_new_tokens=0, prompt_logprobs=True) for piece in pieces)
        )
    scores = [score for result in results for score in result.prompt_logprobs[1:]]
    return math.exp(-sum(scores) / len(scores)), len(scores)


def main(model, *files):
    texts = [" ".join(Path(file).read_text().split()) for file in files]
    pieces = [text[start : start + PIECE] for text in texts for start in range(0, len(text), PIECE)]
    plain, tokens = asyncio.run(perplexity(model, pieces))
    int8, _ = asyncio.run(perplexity(model, pieces, quantize="int8"))
    print(f"{tokens:,} tokens: bfloat16 {plain:.3f}, int8 {int8:.3f} ({int8 / plain - 1:+.2%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
