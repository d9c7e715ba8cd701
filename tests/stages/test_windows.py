"""The cache group of sliding-window layers."""

import pytest

from headrace.pipeline import Engine
from support.checkpoints import MIXED_WINDOWS, random_model, random_tokens, save
from support.sameness import Answer, Call, assert_same_answers, until_idle

WINDOWED = {"model_type": "mistral", "sliding_window": 40}


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return save(random_model(**WINDOWED), tmp_path_factory.mktemp("windowed"))


@pytest.mark.parametrize("model", [WINDOWED, MIXED_WINDOWS, WINDOWED | {"sliding_window": 15}], ids=str)
async def test_same_answers_under_any_load(tmp_path, model):
    long = {"max_new_tokens": 40, "ignore_eos": True}
    calls = [
        Call(random_tokens(100), seed=1, prompt_logprobs=True, **long),
        Call(random_tokens(70), seed=2, num_return_sequences=3, **long),
        Call(random_tokens(47, 1), num_beams=3, num_return_sequences=3, **long),
        *(Call(random_tokens(3, seed), seed=seed, num_return_sequences=4, **long) for seed in range(4)),
    ]
    await assert_same_answers(save(random_model(**model), tmp_path), calls, tight_cache_tokens=18 * 16)


async def test_cache_use_stops_growing_at_the_window(windowed):
    used = set()
    options = {"max_new_tokens": 400, "ignore_eos": True}
    async with Engine.open(windowed) as engine, engine.stream(random_tokens(10), **options) as stream:
        async for _ in stream:
            used.add(engine.stats().blocks_used)
    assert max(used) == 4  # 40 positions reach into four blocks at most.


async def test_a_sequence_may_be_longer_than_the_cache(windowed):
    call = Call(random_tokens(500), seed=0, max_new_tokens=300, ignore_eos=True)
    async with Engine.open(windowed, kv_cache_tokens=128, max_step_tokens=32) as small:
        found = await call.on(small)
        await until_idle(small)
    async with Engine.open(windowed) as large:
        assert Answer.of(found) == Answer.of(await call.on(large))


async def test_a_prefix_is_reused_only_where_its_window_is_still_cached(windowed):
    prompt = random_tokens(400)
    async with Engine.open(windowed, kv_cache_tokens=160, max_step_tokens=32) as engine:
        await engine.generate(prompt, max_new_tokens=1)
        assert (await engine.generate(prompt, max_new_tokens=1)).usage.cached_tokens == 384
        assert (await engine.generate(prompt[:100], max_new_tokens=1)).usage.cached_tokens == 0
