"""Every kind of request works on a file that mixes formats, and keeps its bits."""

import pytest

from headrace.models.kernels.native import supported_levels
from headrace.pipeline import Engine, InputEmbedding
from support.checkpoints import random_tokens
from support.gguf_files import block_model, convert, merging_tokenizer
from support.handover import SETTINGS, calls_of_each_kind, split, stock
from support.kernels import noise
from support.sameness import Answer, Call, all_at_once, assert_same_answers, one_by_one

TYPES = "Q4_0 Q5_1 Q8_0 IQ4_NL MXFP4"  # They take turns, so that fused layers are split.
HIDDEN = 64
VECTORS = Call(
    random_tokens(40), seed=8, max_new_tokens=24, input_embeddings=[InputEmbedding(3, noise(9, HIDDEN))]
)
CALLS = list((calls_of_each_kind() | {"vectors": VECTORS}).values())


def written(folder, model):
    return convert(model, TYPES, tokenizer=merging_tokenizer()).write(folder / "model.gguf")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return written(tmp_path_factory.mktemp("quantized"), block_model())


async def answers(file, run=all_at_once, **settings):
    async with Engine.open(file, **SETTINGS | settings) as engine:
        await stock(engine)
        return list(map(Answer.of, await run(engine, CALLS)))


@pytest.mark.parametrize("cache_dtype", ["auto", "int8"])
async def test_every_request_has_the_same_bits_at_every_level(file, cache_dtype):
    alone = await answers(file, one_by_one, cache_dtype=cache_dtype)
    for level in supported_levels():
        assert await answers(file, instruction_level=level, threads=2, cache_dtype=cache_dtype) == alone


async def test_speculation_changes_nothing(file):
    plain = await answers(file)
    for drafter in ("ngram", file):
        assert await answers(file, one_by_one, speculate=drafter) == plain


async def test_a_hand_over_changes_nothing(file):
    async with split(file, {}) as both:
        assert list(map(Answer.of, await all_at_once(both.engine, CALLS))) == await answers(file)
        assert both.totals.handovers == len(CALLS)


async def test_a_token_gives_the_bits_of_its_supplied_vector(tmp_path):
    model, tokens = block_model(), random_tokens(20)
    async with Engine.open(written(tmp_path, model)) as engine:
        vectors = [InputEmbedding(0, model.get_input_embeddings().weight.detach()[tokens])]
        plain = await engine.generate(tokens, seed=1, max_new_tokens=8)
        supplied = await engine.generate([0] * 20, seed=1, max_new_tokens=8, input_embeddings=vectors)
    assert supplied.sequences == plain.sequences


@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3_5_text"])
async def test_same_answers_under_any_load(tmp_path, model_type):
    long = {"max_new_tokens": 24, "ignore_eos": True}
    calls = [
        Call(random_tokens(140), seed=1, prompt_logprobs=True, **long),
        Call(random_tokens(140, 1), num_beams=3, num_return_sequences=3, **long),
        *(Call(random_tokens(3, seed), seed=seed, num_return_sequences=4, **long) for seed in range(4)),
    ]
    await assert_same_answers(written(tmp_path, block_model(model_type)), calls, tight_cache_tokens=18 * 16)
