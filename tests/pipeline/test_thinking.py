"""Thinking ends within its budget, and a grammar or a catalog starts after it."""

import re

import pytest

from headrace.pipeline import Engine
from support.chatting import THINK, UNTHINK, chat_checkpoint
from support.checkpoints import EOS, random_tokens
from support.sameness import Call, assert_same_answers

CHAT = [{"role": "user", "content": "Is <think> a tag?"}]
OPENED = [*random_tokens(30), THINK]
DIGITS = {"structured_outputs": {"regex": "[0-9]{3}"}}
MANY = {"num_return_sequences": 8, "seed": 0}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return chat_checkpoint(tmp_path_factory.mktemp("thinker"))


@pytest.fixture
async def engine(thinker):
    async with Engine.open(thinker, kv_cache_tokens=16384, threads=1) as engine:
        yield engine


def answer(sequence):
    return sequence.text.partition("</think>\n\n")[2]


@pytest.mark.parametrize("budget", [0, 5])
async def test_the_budget_closes_the_thinking_and_changes_nothing_before(engine, budget):
    options = {"max_new_tokens": 9, "logit_bias": {UNTHINK: -100, EOS: -100}, **MANY}
    free = await engine.generate(OPENED, **options)
    held = await engine.generate(OPENED, thinking_token_budget=budget, **options)
    for own, other in zip(held.sequences, free.sequences, strict=True):
        assert own.token_ids[: budget + 1] == [*other.token_ids[:budget], UNTHINK]
        assert own.token_ids.count(UNTHINK) == 1


async def test_a_model_may_think_before_its_format_or_answer_at_once(engine):
    options = {"logit_bias": {THINK: 2.5, UNTHINK: 3, EOS: 5}, "num_return_sequences": 24, "seed": 0}
    sequences = (await engine.generate(CHAT, **DIGITS, **options)).sequences
    assert {sequence.token_ids[0] == THINK for sequence in sequences} == {True, False}
    for sequence in sequences:
        assert re.fullmatch(r"(<think>.*</think>\n\n)?[0-9]{3}", sequence.text, re.DOTALL)


@pytest.mark.parametrize("prompt", ["plain text", [*OPENED, UNTHINK], [THINK, EOS, 5]])
async def test_no_thinking_is_invited(engine, prompt):
    result = await engine.generate(prompt, **DIGITS, logit_bias={THINK: 100})
    assert re.fullmatch("[0-9]{3}", result.sequences[0].text)


@pytest.mark.parametrize(
    "search", [MANY | {"distinct_items": True}, {"num_beams": 4, "num_return_sequences": 4}]
)
async def test_a_catalog_starts_after_the_thinking(engine, search):
    names = [f"mug {index}" for index in range(8)]
    result = await engine.generate(OPENED, catalog=names, thinking_token_budget=12, **search)
    assert len(result.sequences) == search["num_return_sequences"]
    for sequence in result.sequences:
        assert [names[item.ids[0]] for item in sequence.items] == [answer(sequence)]
    if "distinct_items" in search:
        assert sorted(map(answer, result.sequences)) == names


async def test_same_answers(thinker):
    options = {"thinking_token_budget": 14, "max_new_tokens": 24, "logit_bias": {UNTHINK: 3}}
    long = DIGITS | {"thinking_token_budget": 60, "max_new_tokens": 70, "logit_bias": {UNTHINK: -100}}
    calls = [
        Call(OPENED, **DIGITS, **options, num_return_sequences=4, seed=0),
        Call(OPENED, **DIGITS, **options, num_beams=3),
        Call(OPENED[3:], catalog=["mug", "jug"], **options, num_return_sequences=3, seed=1),
        Call(OPENED[9:], **long, num_return_sequences=2, seed=2),
        Call(OPENED[10:], **long, num_return_sequences=2, seed=3),
    ]
    sampled, beams, *_ = await assert_same_answers(thinker, calls, tight_cache_tokens=224)
    assert all(re.fullmatch("[0-9]{3}", answer(each)) for each in sampled.sequences + beams.sequences)
