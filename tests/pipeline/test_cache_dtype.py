"""An int8 cache holds twice the tokens, costs little accuracy, and works with everything else."""

import math
from pathlib import Path

import pytest
import torch

from headrace.pipeline import Engine, LoadError
from headrace.pipeline.handover.decode import DecodeSide
from headrace.pipeline.startup import sizing
from support.checkpoints import SMOL, random_model, random_tokens, save
from support.handover import SETTINGS, split
from support.sameness import Answer, Call, all_at_once, assert_same_answers

INT8 = {"cache_dtype": "int8"}
LONG = {"max_new_tokens": 24, "ignore_eos": True}
CALLS = [
    Call(random_tokens(140), seed=1, prompt_logprobs=True, **LONG),
    Call(random_tokens(135), seed=2, num_return_sequences=3, **LONG),
    Call(random_tokens(120, 1), num_beams=3, num_return_sequences=3, **LONG),
    Call([5, 6] * 50, temperature=0, logit_bias={5: 20, 6: 20}, **LONG),  # Its repeats are drafted.
]


async def answers_of(engine):
    return [Answer.of(result) for result in await all_at_once(engine, CALLS)]


async def test_the_real_model_keeps_its_perplexity_in_half_the_bytes(monkeypatch):
    monkeypatch.setattr(sizing, "free_memory", lambda: 1 << 30)
    prose = (Path(__file__).parents[1] / "models/prose.txt").read_text()

    async def measure(**settings):
        async with Engine.open(SMOL, device="cpu", **settings) as engine:
            scores = (await engine.generate(prose, max_new_tokens=0, prompt_logprobs=True)).prompt_logprobs
            return engine.info, math.exp(-sum(scores[1:]) / len(scores[1:]))

    (plain, expected), (int8, found) = await measure(), await measure(**INT8)
    assert found == pytest.approx(expected, rel=0.005)
    assert int8.kv_cache_tokens / plain.kv_cache_tokens == pytest.approx(2, abs=0.04)
    assert (plain.cache_dtype, int8.cache_dtype) == ("bfloat16", "int8")
    assert plain.system_fingerprint != int8.system_fingerprint


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gemma3_text", {"dtype": "float32"}), ("qwen3_5_text", {"dtype": "bfloat16", "fixed_point": False})],
)
async def test_same_answers_under_any_load(tmp_path, model_type, settings):
    folder = save(random_model(model_type), tmp_path)
    await assert_same_answers(folder, CALLS, tight_cache_tokens=18 * 16, **INT8, **settings)


async def test_drafts_and_a_hand_over_change_no_bit(tiny):
    async with Engine.open(tiny, **SETTINGS, **INT8) as engine:
        expected = await answers_of(engine)
    async with split(tiny, INT8 | {"speculate": "ngram"}, **INT8) as both:
        assert await answers_of(both.engine) == expected
        assert (both.totals.handovers, both.totals.local_decodes) == (len(CALLS), 0)
        assert both.peers[0].engine.stats().drafted_tokens


@pytest.mark.parametrize("kernels", [("native", "reference"), ("reference", "native")], ids=str)
async def test_another_kernel_set_goes_on_from_the_blocks(tiny, kernels):
    prompt, options = random_tokens(33), {"max_new_tokens": 2, "temperature": 0, "return_hidden_states": True}
    async with split(tiny, INT8 | {"kernels": kernels[1]}, kernels=kernels[0], **INT8) as both:
        handed = await both.engine.generate(prompt, **options)
        own = await both.peers[0].engine.generate(prompt, reuse_cache=False, **options)
        assert both.totals.sent_blocks == 2
    # The values are about 1, and a misplaced key or value changes them by as much.
    torch.testing.assert_close(handed.hidden_states, own.hidden_states, rtol=0, atol=0.05)


async def test_peers_with_other_cache_dtypes_are_refused(tiny):
    async with DecodeSide.open(tiny, **SETTINGS) as plain, DecodeSide.open(tiny, **SETTINGS, **INT8) as int8:
        here, there = plain.fingerprint.mismatch(int8.fingerprint).split(" here, ")
    assert "cache_layout" in here
    assert ("float32" in here, "int8" in there) == (True, True)


async def test_an_unknown_cache_dtype_is_refused(tiny):
    with pytest.raises(LoadError, match=r"cache_dtype.*'auto' or 'int8'"):
        async with Engine.open(tiny, cache_dtype="fp8"):
            pass
