"""Speculation changes the steps, and never the answer."""

import pytest
import torch

from headrace.pipeline import Engine, InputEmbedding, LoadError
from headrace.pipeline.startup.speculation import Speculation
from headrace.stages.decoding.speculative.budget import DraftBudget
from headrace.stages.decoding.speculative.planner import draftable
from support.checkpoints import MIXED_WINDOWS, VOCAB_SIZE, byte_tokenizer, random_model, random_tokens, save
from support.sameness import Answer, Call, all_at_once, assert_same_answers, one_by_one, until_idle

PROMPT = random_tokens(27)
LONG = {"max_new_tokens": 40, "ignore_eos": True}
FEW_TOKENS = {"logit_bias": {7: 100, 8: 100, 9: 100}}  # So that the output repeats itself.
CALLS = [
    Call(PROMPT, temperature=0, top_logprobs=2, **LONG),
    Call(PROMPT[:20], seed=1, num_return_sequences=2, frequency_penalty=0.1, **FEW_TOKENS, **LONG),
    Call(random_tokens(40, 1), seed=2, temperature=0.3, repetition_penalty=1.2, **LONG),
    Call(random_tokens(16, 2), num_beams=2, max_new_tokens=12),
    Call(PROMPT, seed=3, catalog=[[1, 2], [1, 3], [4, 2], [4, 5]], combo_token_size=2, max_items=4),
]


class Oracle:
    """Knows each sequence's tokens, and drafts up to four with a wrong one at the given positions."""

    def __init__(self, expected, wrong):
        self.expected, self.wrong = expected, wrong

    def waits(self, running, load):
        return True

    def prepare(self, running, load, number):
        for planner, sequence in draftable(running):
            tokens, start = self.expected[sequence.index] + [5] * 4, len(sequence.output)
            positions = range(start, start + min(4, planner.draft_budget(sequence)))
            planner.drafts[sequence] = [(tokens[at] + (at in self.wrong)) % VOCAB_SIZE for at in positions]


@pytest.fixture
def oracle(monkeypatch):
    oracle = Oracle([], ())
    monkeypatch.setattr(Speculation, "new_drafter", lambda *_: oracle)
    return oracle


@pytest.fixture
def eager(monkeypatch):
    """Drafts whatever it costs."""
    monkeypatch.setattr(
        DraftBudget, "depth", lambda self, chances, *_: (len([*zip(range(3), chances, strict=False)]), 1e9)
    )


@pytest.fixture(scope="module")
def similar(tmp_path_factory):
    """The tiny model with a little noise, so that some of its drafts are right."""
    model = random_model()
    noise = torch.randn(model.lm_head.weight.shape, generator=torch.Generator().manual_seed(1))
    model.lm_head.weight.data += 0.05 * noise
    return save(model, tmp_path_factory.mktemp("similar"))


async def test_acceptance_and_rejection_at_every_position(tiny, engine, oracle):
    options = {"seed": 1, "num_return_sequences": 2, "presence_penalty": 1, "no_repeat_ngram_size": 2}
    call = Call(PROMPT, max_new_tokens=23, ignore_eos=True, top_logprobs=1, **options)
    plain = await call.on(engine)
    oracle.expected = [sequence.token_ids for sequence in plain.sequences]
    async with Engine.open(tiny, speculate="ngram") as speculating:
        for oracle.wrong in [(), range(23), *({position} for position in range(23))]:
            before = speculating.stats()
            assert Answer.of(await call.on(speculating)) == Answer.of(plain)
            after = await until_idle(speculating)
            accepted = after.accepted_tokens - before.accepted_tokens
            if len(oracle.wrong) != 1:
                assert accepted == (0 if oracle.wrong else after.drafted_tokens - before.drafted_tokens)
                assert after.drafted_tokens > before.drafted_tokens


async def test_an_end_inside_an_accepted_draft(tiny, engine, oracle):
    letters = {"logit_bias": dict.fromkeys(range(64, 90), 100), "seed": 0}
    (whole,) = (await engine.generate(PROMPT, max_new_tokens=12, **letters)).sequences
    oracle.expected = [whole.token_ids]
    async with Engine.open(tiny, speculate="ngram") as speculating:
        for end in range(1, 11):
            for ending in (
                {"stop": whole.text[end : end + 2], "max_new_tokens": 12},
                {"stop_token_ids": [whole.token_ids[end]], "max_new_tokens": 12},
                {"max_new_tokens": end},
            ):
                call = Call(PROMPT, **letters, **ending)
                assert Answer.of(await call.on(speculating)) == Answer.of(await call.on(engine))
        assert (await until_idle(speculating)).accepted_tokens > 0


@pytest.mark.parametrize("drafter", ["ngram", "model"])
@pytest.mark.parametrize("windows", [False, True])
async def test_each_drafter_gives_the_plain_answers(tmp_path, similar, eager, drafter, windows):
    folder = save(random_model(**MIXED_WINDOWS if windows else {}), tmp_path)
    speculate = "ngram" if drafter == "ngram" else folder if windows else similar
    found = await assert_same_answers(folder, CALLS, tight_cache_tokens=13 * 16, speculate=speculate)
    async with Engine.open(folder) as plain:
        assert [*map(Answer.of, found)] == [*map(Answer.of, await one_by_one(plain, CALLS))]
    async with Engine.open(folder, speculate=speculate) as engine:
        await all_at_once(engine, CALLS)
        stats = await until_idle(engine)
        assert 0 < stats.accepted_tokens < stats.drafted_tokens


async def test_a_model_that_drafts_for_itself_is_always_right(tiny, eager):
    """Which shows that the drafter has the right tokens, cache and random numbers."""
    async with Engine.open(tiny, speculate=tiny, max_step_tokens=16) as engine:
        await all_at_once(
            engine, [Call(PROMPT, seed=seed, num_return_sequences=2, **LONG) for seed in (0, 1)]
        )
        stats = await until_idle(engine)
        assert stats.accepted_tokens == stats.drafted_tokens > 80


async def test_drafting_follows_acceptance(tiny):
    async with Engine.open(tiny, speculate="ngram") as engine:
        await engine.generate(PROMPT, max_new_tokens=200, logit_bias={7: 100})
        repeating = await until_idle(engine)
        await engine.generate(PROMPT, max_new_tokens=200, ignore_eos=True, temperature=100, seed=0)
        assert repeating.accepted_tokens > 160
        assert engine.stats().drafted_tokens - repeating.drafted_tokens < 20


@pytest.mark.parametrize("rate", [0.3, 0.6, 0.9])
def test_a_larger_batch_drafts_no_further(rate):
    depths = [DraftBudget(8, 20, 256).depth([rate] * 8, load)[0] for load in (1, 4, 16, 64, 256)]
    assert depths == sorted(depths, reverse=True)
    assert depths[0] > depths[-1] == 0


async def test_a_draft_model_with_another_tokenizer_is_refused(tiny, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["wheel"])
    tokenizer.save_pretrained(save(random_model(), tmp_path))
    with pytest.raises(LoadError, match="another tokenizer"):
        async with Engine.open(tiny, speculate=tmp_path):
            pass


async def test_a_folder_without_a_model_is_blamed_on_the_setting(tiny, tmp_path):
    with pytest.raises(LoadError, match=r"speculate takes ngram, mtp or a draft model: .*config\.json"):
        async with Engine.open(tiny, speculate=tmp_path):
            pass


@pytest.mark.parametrize("steps_in_flight", [1, 2])
async def test_a_next_turn_reuses_blocks_that_held_wrong_drafts(tiny, engine, oracle, steps_in_flight):
    """The prompt's vectors lie in the partial block that the output fills."""
    span = InputEmbedding(len(PROMPT) - 2, torch.ones(engine.info.hidden_size))
    first = Call(PROMPT, seed=1, input_embeddings=[span], **LONG)
    (sequence,) = (await first.on(engine)).sequences
    oracle.expected, oracle.wrong = [sequence.token_ids], range(0, 40, 3)
    async with Engine.open(tiny, speculate="ngram", steps_in_flight=steps_in_flight) as speculating:
        await first.on(speculating)
        for spans, cached in [([span], 64), ([], 16)]:
            prompt, options = PROMPT + sequence.token_ids, {"input_embeddings": spans, "max_new_tokens": 1}
            found = await speculating.generate(prompt, seed=2, **options)
            cold = await engine.generate(prompt, seed=2, reuse_cache=False, **options)
            assert (Answer.of(found), found.usage.cached_tokens) == (Answer.of(cold), cached)
