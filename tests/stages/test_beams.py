"""Beam search: against transformers, and under every load."""

import asyncio

import pytest
import torch

from headrace.pipeline import Engine, InvalidRequest, RequestFailed
from support.checkpoints import EOS, VOCAB_SIZE, random_model, random_tokens
from support.sameness import Call, assert_same_answers, until_idle

PROMPT = random_tokens(21)


class Only:
    """Masks all but some tokens."""

    def __init__(self, *tokens):
        self.mask = torch.full([VOCAB_SIZE], -torch.inf)
        self.mask[list(tokens)] = 0

    def start(self, prompt):
        return None

    def apply(self, states, logits):
        return logits + self.mask

    def advance(self, state, token):
        return None


def transformers_beams(prompt, *, logit_bias=None, stop_token_ids=(), **options):
    output = random_model().generate(
        torch.tensor([prompt]),
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
        pad_token_id=VOCAB_SIZE - 1,
        eos_token_id=[EOS, *stop_token_ids],
        sequence_bias=logit_bias and [[[token], float(bias)] for token, bias in logit_bias.items()],
        **options,
    )
    lengths = (output.beam_indices >= 0).sum(1).tolist()
    tokens = [
        row[len(prompt) :][:length] for row, length in zip(output.sequences.tolist(), lengths, strict=True)
    ]
    return tokens, output.sequences_scores.tolist()


@pytest.mark.parametrize("early_stopping", [True, False, "never"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"logit_bias": {EOS: 3}},
        {"logit_bias": {EOS: 3, 7: 3}, "stop_token_ids": [7], "length_penalty": 2},
        {"logit_bias": {EOS: 2}, "length_penalty": 0, "min_new_tokens": 3},
        {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2},
    ],
    ids=str,
)
async def test_beams_equal_transformers(engine, early_stopping, options):
    options = options | {"num_beams": 6, "num_return_sequences": 6, "max_new_tokens": 14}
    result = await engine.generate(PROMPT, early_stopping=early_stopping, **options)
    tokens, scores = transformers_beams(PROMPT, early_stopping=early_stopping, **options)
    assert [sequence.token_ids for sequence in result.sequences] == tokens
    assert [sequence.score for sequence in result.sequences] == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("length", [15, 16, 17, 31, 32, 33])
async def test_forks_around_a_block_boundary(engine, length):
    """A beam's log-probabilities are those of its tokens computed afresh, to the bit."""
    prompt = random_tokens(length)
    result = await engine.generate(
        prompt, num_beams=5, num_return_sequences=5, max_new_tokens=20, top_logprobs=2
    )
    for beam in result.sequences:
        fresh = await engine.generate(
            prompt + beam.token_ids, max_new_tokens=0, prompt_logprobs=True, top_logprobs=2
        )
        assert beam.logprobs == fresh.prompt_logprobs[length:]
        assert beam.top_logprobs == fresh.prompt_top_logprobs[length:]


async def test_same_beams_under_any_load(tiny):
    calls = [
        Call(random_tokens(40), num_beams=7, num_return_sequences=7, max_new_tokens=20),
        Call(random_tokens(31, 1), variable_num_beams=[2, 8, 4], max_new_tokens=24, repetition_penalty=2),
        Call(random_tokens(16, 2), num_return_sequences=3, seed=1, max_new_tokens=30, ignore_eos=True),
        Call(random_tokens(33, 3), num_beams=8, num_return_sequences=3, max_new_tokens=12, stop=["a", "Z"]),
    ]
    await assert_same_answers(tiny, calls, tight_cache_tokens=26 * 16)


async def test_a_search_wider_than_its_choices_scores_them_all(engine):
    options = {"num_beams": 300, "num_return_sequences": 300, "logits_processors": [Only(3, 4, 5, 6)]}
    result = await engine.generate(PROMPT, max_new_tokens=4, length_penalty=0, **options)
    assert len({tuple(sequence.token_ids) for sequence in result.sequences}) == len(result.sequences) == 4**4
    scores = [sequence.score for sequence in result.sequences]
    assert scores == sorted(scores, reverse=True)
    assert scores == pytest.approx([sequence.cum_logprob for sequence in result.sequences], abs=1e-4)


async def test_the_prompt_is_computed_once_and_each_round_at_its_width(engine):
    await engine.generate(PROMPT, variable_num_beams=[3, 280, 5], max_new_tokens=5, ignore_eos=True)
    assert (await until_idle(engine)).computed_tokens == len(PROMPT) + 3 + 280 + 5 + 5


async def test_a_stop_string_ends_a_beam_as_its_token_would(engine):
    (token,) = (await engine.generate("q", max_new_tokens=0)).prompt_token_ids
    options = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 8, "logit_bias": {token: 5}}
    by_text = await engine.generate(PROMPT, stop="q", **options)
    by_id = await engine.generate(PROMPT, stop_token_ids=[token], **options)
    assert [each.token_ids for each in by_text.sequences] == [each.token_ids for each in by_id.sequences]
    assert "q" in [each.stop_reason for each in by_text.sequences]
    assert not any("q" in each.text for each in by_text.sequences)


async def test_a_stream_gets_each_beam_whole(engine):
    async with engine.stream(PROMPT, num_beams=3, num_return_sequences=2, max_new_tokens=5) as stream:
        updates = [(update.token_ids, update.score) async for update in stream]
        assert updates == [(each.token_ids, each.score) for each in (await stream.result()).sequences]


async def test_ordinary_streams_move_beside_the_widest_search(tiny):
    async with Engine.open(tiny, kv_cache_tokens=4200 * 16) as engine:
        search = asyncio.ensure_future(engine.generate(PROMPT, num_beams=4096, max_new_tokens=4))
        await engine.generate(PROMPT, max_new_tokens=20, ignore_eos=True)
        assert not search.done()  # Each of its later rounds takes more than 16 steps.
        assert (await search).usage.output_tokens <= 4
        await until_idle(engine)


async def test_no_allowed_token_fails_only_its_search(engine):
    doomed, other = await asyncio.gather(
        engine.generate(PROMPT, num_beams=3, logits_processors=[Only()]),
        engine.generate(PROMPT, num_beams=3, max_new_tokens=4),
        return_exceptions=True,
    )
    assert isinstance(doomed, RequestFailed)
    assert "all are masked" in str(doomed)
    assert other.sequences[0].token_ids == transformers_beams(PROMPT, num_beams=3, max_new_tokens=4)[0][0]


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("num_beams", {"num_beams": 4097}),
        ("num_beams", {"num_beams": 2000}),
        ("max_new_tokens", {"num_beams": 500, "max_new_tokens": 100}),
        ("max_new_tokens", {"num_beams": 2, "max_new_tokens": 0}),
        ("num_return_sequences", {"variable_num_beams": [8, 2], "num_return_sequences": 3}),
        ("num_beams", {"variable_num_beams": [8, 2], "num_beams": 3}),
        ("temperature", {"num_beams": 2, "temperature": 0.7}),
        ("length_penalty", {"length_penalty": 2}),
    ],
)
async def test_a_search_that_cannot_run_is_refused(engine, field, options):
    with pytest.raises(InvalidRequest, match=field) as refusal:
        await engine.generate(PROMPT, **options)
    assert refusal.value.field == field
