"""The error of prompt log-probabilities against transformers in float32, on the start of some text files.

python benchmarks/accuracy.py MODEL TOKENS FILE...
"""

import asyncio
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from headrace.pipeline import Engine

ROWS = 256  # So many positions' logits are held at a time.


async def headrace_logprobs(model, tokens, **settings):
    async with Engine.open(model, dtype="bfloat16", kv_cache_tokens=len(tokens) + 16, **settings) as engine:
        result = await engine.generate(tokens, max_new_tokens=0, prompt_logprobs=True)
    return torch.tensor(result.prompt_logprobs[1:])


@torch.no_grad()
def transformers_logprobs(name, tokens, dtype):
    model, ids = AutoModelForCausalLM.from_pretrained(name, dtype=dtype), torch.tensor(tokens)
    hidden = model.base_model(ids[None], use_cache=False).last_hidden_state[0, :-1]
    parts = zip(hidden.split(ROWS), ids[1:, None].split(ROWS), strict=True)
    return torch.cat([model.lm_head(x).float().log_softmax(-1).gather(1, ids)[:, 0] for x, ids in parts])


def main(model, count, *files):
    text = " ".join(word for file in files for word in Path(file).read_text().split())
    tokens = AutoTokenizer.from_pretrained(model)(text).input_ids[: int(count)]
    exact = transformers_logprobs(model, tokens, torch.float32)
    found = {
        "Headrace": asyncio.run(headrace_logprobs(model, tokens)),
        "Headrace without fixed point": asyncio.run(headrace_logprobs(model, tokens, fixed_point=False)),
        "transformers in bfloat16": transformers_logprobs(model, tokens, torch.bfloat16),
    }
    for name, logprobs in found.items():
        errors = (logprobs - exact).abs()
        print(f"{name}: mean {errors.mean():.5f}, largest {errors.max():.4f}, over {len(tokens):,} tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
