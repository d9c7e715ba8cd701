"""The cache group of recurrent layers: forks, snapshots, and running out of states."""

import pytest

from headrace.pipeline import Engine, InvalidRequest
from headrace.pipeline.settings import Settings
from headrace.pipeline.startup.loading import load
from headrace.stages.cache.recurrent import SNAPSHOT_TOKENS
from support.checkpoints import random_model, random_tokens, save
from support.sameness import Answer, Call, all_at_once, one_by_one, until_idle
from support.stepping import Stepper

PROMPT = random_tokens(3 * SNAPSHOT_TOKENS)
GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save(random_model("qwen3_5_text"), tmp_path_factory.mktemp("hybrid"))


async def reused(engine, prompt):
    """The tokens that came from the cache, which must not have changed the answer."""
    found = await engine.generate(prompt, **GREEDY)
    assert Answer.of(found) == Answer.of(await engine.generate(prompt, reuse_cache=False, **GREEDY))
    return found.usage.cached_tokens


async def test_a_prefix_is_reused_up_to_its_last_snapshot(hybrid):
    async with Engine.open(hybrid, kv_cache_tokens=4096, max_step_tokens=SNAPSHOT_TOKENS + 9) as engine:
        assert await reused(engine, PROMPT[:300]) == 0
        # A prompt's last token is always computed, so one that ends on a snapshot cannot use it.
        for length, cached in [(300, 256), (257, 256), (256, 128), (129, 128), (128, 0)]:
            assert await reused(engine, PROMPT[:length]) == cached
        assert await reused(engine, PROMPT[:250] + random_tokens(50, 1)) == 128


async def test_a_shared_prefix_gets_a_snapshot_where_prompts_part(hybrid):
    prompts = [PROMPT[:150] + random_tokens(250, seed) for seed in (1, 2, 3)]
    async with Engine.open(hybrid, kv_cache_tokens=4096) as engine:
        assert [await reused(engine, prompt) for prompt in prompts] == [0, 0, 128]


@pytest.mark.parametrize("steps_in_flight", [1, 2])
async def test_an_output_leaves_snapshots_for_the_next_turn(hybrid, steps_in_flight):
    async with Engine.open(hybrid, kv_cache_tokens=4096, steps_in_flight=steps_in_flight) as engine:
        turn = await engine.generate(
            PROMPT[:120], seed=0, max_new_tokens=20, ignore_eos=True, num_return_sequences=2
        )
        for sequence in turn.sequences:
            assert await reused(engine, PROMPT[:120] + sequence.token_ids) == 128


async def test_a_snapshot_is_no_use_without_the_keys_and_values_before_it(hybrid):
    async with Engine.open(hybrid, kv_cache_tokens=320, max_step_tokens=128, max_step_rows=4) as engine:
        await engine.generate(PROMPT[:300], **GREEDY)
        await engine.generate(random_tokens(100, 1), **GREEDY)  # Evicts the prompt's later blocks.
        assert await reused(engine, PROMPT[:300]) == 128


async def test_a_snapshot_is_not_read_in_the_step_that_writes_it(hybrid):
    settings, call = Settings(kv_cache_tokens=4096), Call(PROMPT[:140], **GREEDY)
    async with load(str(hybrid), settings, lambda *_: None) as loaded:
        stepper = Stepper(loaded, settings)
        callers = [stepper.submit(call), stepper.submit(call)]
        assert [row.start for row in stepper.plan().rows] == [0, 0]
        callers.append(stepper.submit(call))  # The next step may, although this one is still in flight.
        assert [row.start for row in stepper.plan().rows] == [128] * 3
        await stepper.drain()
    assert callers[0].tokens == callers[1].tokens == callers[2].tokens


async def test_requests_take_turns_when_states_run_out(hybrid):
    long, width = {"max_new_tokens": 12, "ignore_eos": True}, 47
    calls = [
        *(Call(PROMPT[:16], seed=seed, num_return_sequences=width, **long) for seed in range(2)),
        Call(PROMPT[:16], num_beams=width, **long),
    ]
    async with Engine.open(hybrid, kv_cache_tokens=16384) as roomy:
        expected = await one_by_one(roomy, calls)
    # Keys and values have room for two requests, and the states only just for one.
    async with Engine.open(hybrid, kv_cache_tokens=100 * 16) as engine:
        with pytest.raises(InvalidRequest, match="48 recurrent states"):
            await engine.generate(PROMPT[:16], num_return_sequences=width + 1, **long)
        found = await all_at_once(engine, calls)
        assert (await until_idle(engine)).preemptions
    assert list(map(Answer.of, found)) == list(map(Answer.of, expected))
