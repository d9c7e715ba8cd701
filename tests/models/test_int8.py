"""int8 weights: their rounding, and whole engines."""

import pytest
import torch

from headrace.models.quantization.int8 import Int8
from headrace.pipeline import Engine, LoadError
from support.checkpoints import random_model, random_tokens, save
from support.kernels import noise
from support.sameness import Call, assert_same_answers


def test_no_weight_moves_by_more_than_half_a_step():
    weight = noise(5000, 9) * torch.logspace(-6, 3, 5000)[:, None]
    weight[7] = 0
    assert (
        (Int8().decode(Int8().encode(weight)) - weight).abs() <= weight.abs().amax(1, keepdim=True) / 253.9
    ).all()


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3_moe"])
async def test_an_engine_stays_near_its_unquantised_self(tmp_path, model_type):
    folder, scores = save(random_model(model_type), tmp_path), {}
    settings = {
        "plain": {},
        "native": {"quantize": "int8"},
        "reference": {"quantize": "int8", "kernels": "reference"},
    }
    for name, own in settings.items():
        async with Engine.open(folder, device="cpu", **own) as engine:
            result = await engine.generate(random_tokens(200), max_new_tokens=0, prompt_logprobs=True)
            scores[name] = torch.tensor(result.prompt_logprobs[1:])
    for name in ("native", "reference"):
        assert 0 < (scores[name] - scores["plain"]).abs().median() < scores["plain"].std() / 20


async def test_same_answers_under_any_load(tiny):
    calls = [
        Call(random_tokens(40, seed), seed=seed, max_new_tokens=40, ignore_eos=True) for seed in range(3)
    ]
    await assert_same_answers(tiny, calls, tight_cache_tokens=128, quantize="int8")


async def test_float32_is_refused_on_the_native_kernels(tiny):
    with pytest.raises(LoadError, match="int8 weights need bfloat16"):
        async with Engine.open(tiny, quantize="int8", dtype="float32", device="cpu"):
            pass
