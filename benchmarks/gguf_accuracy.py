"""The error of prompt log-probabilities against a GGUF file's own weights in float32, beside llama.cpp's.

python benchmarks/gguf_accuracy.py MODEL.gguf TOKENS FILE...

It needs llama-cpp-python.
"""

import asyncio
import sys
from pathlib import Path

import torch
from llama_cpp import Llama

from headrace.pipeline import Engine


async def headrace_logprobs(model, tokens, **settings):
    async with Engine.open(model, kv_cache_tokens=len(tokens) + 16, **settings) as engine:
        result = await engine.generate(tokens, max_new_tokens=0, prompt_logprobs=True)
    return torch.tensor(result.prompt_logprobs[1:])


def llamacpp_logprobs(model, tokens, flash):
    llama = Llama(model, n_ctx=len(tokens), logits_all=True, flash_attn=flash, verbose=False)
    llama.eval(tokens)
    logits = torch.from_numpy(llama.scores[: len(tokens) - 1])
    return logits.log_softmax(-1).gather(1, torch.tensor(tokens)[1:, None])[:, 0]


def main(model, count, *files):
    text = " ".join(word for file in files for word in Path(file).read_text().split())
    tokens = Llama(model, vocab_only=True, verbose=False).tokenize(text.encode())[: int(count)]
    exact = asyncio.run(headrace_logprobs(model, tokens, kernels="reference", dtype="float32"))
    found = {
        "Headrace": asyncio.run(headrace_logprobs(model, tokens)),
        "llama.cpp": llamacpp_logprobs(model, tokens, flash=False),
        "llama.cpp with flash attention": llamacpp_logprobs(model, tokens, flash=True),
    }
    for name, logprobs in found.items():
        errors = (logprobs - exact).abs()
        print(f"{name}: mean {errors.mean():.5f}, largest {errors.max():.4f}, over {len(tokens):,} tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
