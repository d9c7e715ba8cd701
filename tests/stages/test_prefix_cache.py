import pytest

from headrace.models.step.limits import BLOCK_TOKENS as BLOCK
from headrace.pipeline import Engine
from support.checkpoints import random_tokens
from support.sameness import Call, all_at_once, until_idle

PROMPT = random_tokens(4 * BLOCK + 5)


async def cached(engine, prompt, **options):
    return (await engine.generate(prompt, max_new_tokens=1, **options)).usage.cached_tokens


async def test_only_whole_leading_blocks_are_reused(engine):
    assert await cached(engine, PROMPT) == 0
    assert await cached(engine, PROMPT) == 4 * BLOCK
    assert await cached(engine, PROMPT[: 2 * BLOCK + 3] + random_tokens(40, 1)) == 2 * BLOCK
    assert await cached(engine, PROMPT[BLOCK:]) == 0  # The same tokens, at other positions.
    assert await cached(engine, PROMPT[: 4 * BLOCK]) == 3 * BLOCK  # The last token's logits are needed.


async def test_cached_tokens_are_not_computed(engine):
    await cached(engine, PROMPT)
    await cached(engine, PROMPT)
    stats = await until_idle(engine)
    assert (stats.computed_tokens, stats.cached_tokens) == (len(PROMPT) + 5, 4 * BLOCK)
    assert stats.blocks_cached == 4


async def test_the_next_turn_reuses_each_sequences_output(engine):
    turn = await engine.generate(PROMPT, max_new_tokens=30, ignore_eos=True, num_return_sequences=2, seed=0)
    for sequence in turn.sequences:
        prompt, options = PROMPT + sequence.token_ids, {"max_new_tokens": 4, "temperature": 0}
        reused = await engine.generate(prompt, **options)
        assert reused.usage.cached_tokens == 6 * BLOCK
        assert reused.sequences == (await engine.generate(prompt, reuse_cache=False, **options)).sequences


async def test_reuse_cache_false_neither_reads_nor_fills(engine):
    await cached(engine, PROMPT, reuse_cache=False)
    assert await cached(engine, PROMPT) == 0
    assert await cached(engine, PROMPT, reuse_cache=False) == 0


async def test_a_salt_shares_only_with_itself(engine):
    salts = ["a", "b", None]
    assert [await cached(engine, PROMPT, cache_salt=salt) for salt in salts] == [0] * 3
    assert [await cached(engine, PROMPT, cache_salt=salt) for salt in salts] == [4 * BLOCK] * 3


async def test_a_scored_prompt_fills_the_cache_but_does_not_read_it(engine):
    assert [await cached(engine, PROMPT, prompt_logprobs=True) for _ in range(2)] == [0, 0]
    assert await cached(engine, PROMPT) == 4 * BLOCK


async def test_the_prefix_used_longest_ago_is_evicted_from_its_end(tiny):
    first, second = random_tokens(3 * BLOCK + 1, 1), random_tokens(3 * BLOCK + 1, 2)
    async with Engine.open(tiny, kv_cache_tokens=8 * BLOCK) as engine:
        for prompt in (first, second, first):
            await cached(engine, prompt)
        await cached(engine, random_tokens(2 * BLOCK + 1, 3))  # Three blocks, where two are blank.
        assert await cached(engine, first) == 3 * BLOCK
        assert await cached(engine, second) == 2 * BLOCK


@pytest.mark.parametrize("max_step_tokens", [24, 512])
async def test_a_prefix_that_arrives_many_times_at_once_is_computed_once(tiny, max_step_tokens):
    calls = [Call(PROMPT[: 4 * BLOCK] + random_tokens(3, seed), max_new_tokens=1) for seed in range(8)]
    async with Engine.open(tiny, kv_cache_tokens=1024, max_step_tokens=max_step_tokens) as engine:
        await all_at_once(engine, calls)
        assert engine.stats().computed_tokens == 4 * BLOCK + 8 * 3


async def test_siblings_compute_their_prompt_once(engine):
    await engine.generate(PROMPT, num_return_sequences=6, max_new_tokens=4, ignore_eos=True)
    assert engine.stats().computed_tokens == len(PROMPT) + 6 * 3
