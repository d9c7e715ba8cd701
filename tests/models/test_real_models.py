"""Real weights against transformers."""

from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from headrace.pipeline import Engine
from support.checkpoints import DISTILGPT2, SMOL

PROSE = Path(__file__).with_name("prose.txt").read_text()
SMALL = {"kv_cache_tokens": 1024, "max_step_tokens": 64, "max_step_rows": 2}


@pytest.fixture(scope="module")
def reference():
    """Gives transformers' float32 model, kept until this module's tests are over."""
    return cache(lambda name: AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))


@torch.no_grad()
def prompt_logprobs(model, tokens):
    ids = torch.tensor(tokens)
    return -torch.nn.functional.cross_entropy(
        model(ids[None]).logits[0, :-1].float(), ids[1:], reduction="none"
    )


@pytest.mark.parametrize(
    ("name", "prompt"),
    [(DISTILGPT2, PROSE[:170]), (SMOL, [{"role": "user", "content": "How does a water wheel work?"}])],
    ids=["distilgpt2", "SmolLM2"],
)
async def test_greedy_tokens_equal_transformers(reference, name, prompt):
    async with Engine.open(name, dtype="float32", **SMALL) as engine:
        result = await engine.generate(prompt, max_new_tokens=24, temperature=0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    (expected,) = reference(name).generate(**inputs, max_new_tokens=24, do_sample=False)
    assert result.prompt_token_ids + result.sequences[0].token_ids == expected.tolist()


async def test_bfloat16_is_twice_as_near_to_float32_as_transformers_own(reference):
    async with Engine.open(SMOL, dtype="bfloat16", **SMALL) as engine:
        result = await engine.generate(PROSE, max_new_tokens=0, prompt_logprobs=True)
    tokens = result.prompt_token_ids
    exact = prompt_logprobs(reference(SMOL), tokens)
    theirs = prompt_logprobs(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16), tokens)
    our_error = (torch.tensor(result.prompt_logprobs[1:]) - exact).abs().mean()
    their_error = (theirs - exact).abs().mean()
    print(f"mean error over {len(tokens)} tokens: Headrace {our_error:.4f}, transformers {their_error:.4f}")
    assert our_error <= their_error / 2
