"""Compares the perplexity of checkpoints and settings on the prose in some text files.

python benchmarks/perplexity.py MODEL FILE... [--against VARIANT]...

A variant is another checkpoint, engine settings, or both, between commas. The default is quantize=int8.

    --against quantize=int4 --against model.Q4_0.gguf --against model.Q4_0.gguf,cache_dtype=int8
"""

import argparse
import asyncio
import json
import math
from contextlib import suppress
from pathlib import Path
from statistics import fmean, stdev

from headrace.pipeline import Engine

PIECE = 3000  # Characters that are scored together.


async def score(model, pieces, **settings):
    """Returns the log probability of every token but each piece's first."""
    async with Engine.open(model, **settings) as engine:
        results = await asyncio.gather(
            *(engine.generate(piece, max_new_tokens=0, prompt_logprobs=True) for piece in pieces)
        )
    return [logprob for result in results for logprob in result.prompt_logprobs[1:]]


def parse_variant(variant, model):
    settings = {}
    for part in variant.split(","):
        name, equals, value = part.partition("=")
        if equals and name.isidentifier():
            settings[name] = value
            with suppress(ValueError):  # Numbers and truth values are written as in JSON.
                settings[name] = json.loads(value)
        else:
            model = part
    return model, settings


def describe_change(plain, other):
    if len(other) != len(plain):
        return f"over {len(other):,} tokens of another tokenizer, so it cannot be compared"
    losses = [before - after for before, after in zip(plain, other, strict=True)]
    change, error = math.expm1(fmean(losses)), stdev(losses) / math.sqrt(len(losses))
    return f"({change:+.2%} ± {error:.2%}), mean log-probability error {fmean(map(abs, losses)):.4f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--against", action="append", metavar="VARIANT")
    arguments = parser.parse_args()
    texts = [" ".join(file.read_text().split()) for file in arguments.files]
    pieces = [text[start : start + PIECE] for text in texts for start in range(0, len(text), PIECE)]
    plain = asyncio.run(score(arguments.model, pieces))
    print(f"{arguments.model}: {math.exp(-fmean(plain)):.3f} over {len(plain):,} tokens", flush=True)
    for variant in arguments.against or ["quantize=int8"]:
        model, settings = parse_variant(variant, arguments.model)
        other = asyncio.run(score(model, pieces, **settings))
        print(f"{variant}: {math.exp(-fmean(other)):.3f} {describe_change(plain, other)}", flush=True)


if __name__ == "__main__":
    main()
