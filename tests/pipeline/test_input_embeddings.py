"""Supplied vectors in and hidden states out, against plain prompts, transformers and the same call alone."""

import numpy as np
import pytest
import torch

from headrace.models.step.limits import BLOCK_TOKENS
from headrace.pipeline import Engine, InputEmbedding
from support.checkpoints import BOS, EOS, random_model, random_tokens, save
from support.kernels import noise
from support.sameness import Answer, Call, all_at_once, assert_same_answers, one_by_one

HIDDEN = 72
GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True, "return_hidden_states": True}
# Position and rows in 50 tokens, out of order: the last, the first, and across one and two blocks' ends.
PLACES = [(49, 1), (0, 3), (14, 4), (30, 19)]


def spans(*places, seed=0):
    return [InputEmbedding(at, noise(rows, HIDDEN, seed=seed + at)) for at, rows in places]


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def source(request, tmp_path_factory):
    model = random_model(request.param).requires_grad_(False)
    return model, save(model, tmp_path_factory.mktemp(request.param), tokenizer=False)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_the_tokens_own_embeddings_change_no_bit(source, dtype):
    model, folder = source
    prompt = random_tokens(50)
    own = model.get_input_embeddings().weight[prompt].to(getattr(torch, dtype))
    supplied = [InputEmbedding(at, own[at : at + rows]) for at, rows in PLACES]
    calls = [
        Call(prompt, input_embeddings=[], **GREEDY),
        Call(prompt, input_embeddings=supplied, **GREEDY),
        Call(random_tokens(50, seed=1), input_embeddings=[InputEmbedding(0, own)], **GREEDY),
    ]
    async with Engine.open(folder, dtype=dtype, kv_cache_tokens=1024) as engine:
        plain, *others = map(Answer.of, await one_by_one(engine, calls))
    assert others == [plain, plain]


@pytest.mark.parametrize("kernels", ["native", "reference"])
async def test_random_vectors_and_hidden_states_match_transformers(source, kernels):
    model, folder = source
    prompt = random_tokens(50)
    async with Engine.open(
        folder, dtype="float32", kernels=kernels, kv_cache_tokens=1024, max_step_tokens=24
    ) as engine:
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            vectors = {at: noise(rows, HIDDEN, seed=at).div(3).to(dtype) for at, rows in PLACES}
            supplied = [InputEmbedding(position=at, vectors=each) for at, each in vectors.items()]
            result = await engine.generate(prompt, input_embeddings=supplied, **GREEDY)
            (sequence,) = result.sequences

            embeds = model.get_input_embeddings().weight[[*prompt, *sequence.token_ids[:-1]]]
            for at, each in vectors.items():
                embeds[at : at + len(each)] = each
            expected = model(inputs_embeds=embeds[None], output_hidden_states=True)
            best = expected.logits[0, len(prompt) - 1 :].log_softmax(-1).max(-1)
            assert list(sequence.token_ids) == best.indices.tolist()
            assert list(sequence.logprobs) == pytest.approx(best.values.tolist(), abs=1e-4)
            hidden_state = expected.hidden_states[-1][0, len(prompt) - 1]
            torch.testing.assert_close(result.hidden_states, hidden_state, rtol=0, atol=1e-4)


async def test_spans_and_hidden_states_are_the_same_under_every_condition(tiny):
    def call(length, places, **options):
        shared = {"seed": 1, "max_new_tokens": 20, "return_hidden_states": True}
        prompt = random_tokens(length, seed=length)
        return Call(prompt, input_embeddings=spans(*places), **shared | options)

    long = {"ignore_eos": True}
    calls = [
        call(9, [], max_new_tokens=60, **long),
        call(50, PLACES, **long),
        call(50, [], **long),
        call(32, [(12, 20)], **long),
        call(1, [(0, 1)], **long),
        call(37, [(10, 27)], num_return_sequences=4, **long),
        call(21, [(15, 2), (20, 1)], num_beams=4, num_return_sequences=2, max_new_tokens=8),
        call(35, [(3, 30)], catalog=["red", "rose", "blue"], num_return_sequences=2, max_new_tokens=None),
        call(40, [(0, 40)], repetition_penalty=1.5, frequency_penalty=1.0, **long),
        call(33, [(5, 20)], prompt_logprobs=True, max_new_tokens=0),
    ]
    results = await assert_same_answers(tiny, calls, tight_cache_tokens=256)
    assert len({tuple(result.hidden_states.tolist()) for result in results}) == len(calls)


async def test_a_step_gives_each_of_its_requests_its_own_hidden_state(engine):
    options = GREEDY | {"max_new_tokens": 1}
    calls = [Call([5, 6], input_embeddings=spans((1, 1), seed=seed), **options) for seed in range(300)]
    together = await all_at_once(engine, calls)
    assert engine.stats().stages["forward"].steps < len(calls)
    assert list(map(Answer.of, together)) == list(map(Answer.of, await one_by_one(engine, calls)))


async def test_reuse_ends_at_the_block_of_the_first_difference_in_either_order(engine):
    prompt, vectors = random_tokens(70), noise(30, HIDDEN)
    changed = vectors.clone()
    changed[-1, -1] += 1
    base = [InputEmbedding(20, vectors)]
    cut = [InputEmbedding(27, vectors[7:]), InputEmbedding(20, vectors[:7])]
    for number, (other, shared_tokens) in enumerate(
        [
            (base, 69),
            (cut, 69),
            ([InputEmbedding(20, changed)], 49),
            ([InputEmbedding(20, vectors[:15])], 35),
            ([InputEmbedding(21, vectors)], 20),
            ([], 20),
            ([*base, *spans((0, 1))], 0),
        ]
    ):
        for order, (first, second) in enumerate([(base, other), (other, base)]):
            options = GREEDY | {"cache_salt": f"{number} {order}"}
            await engine.generate(prompt, input_embeddings=first, **options)
            warm = await engine.generate(prompt, input_embeddings=second, **options)
            cold = await engine.generate(prompt, input_embeddings=second, reuse_cache=False, **options)
            assert warm.usage.cached_tokens == shared_tokens - shared_tokens % BLOCK_TOKENS
            assert Answer.of(warm) == Answer.of(cold)


async def test_a_block_that_the_output_filled_remembers_the_prompts_vectors(engine):
    prompt, supplied = random_tokens(20), spans((18, 1))
    first = await engine.generate(prompt, input_embeddings=supplied, **GREEDY | {"max_new_tokens": 20})
    longer = [*prompt, *first.sequences[0].token_ids]
    for again, cached in [([], 16), (spans((18, 1), seed=1), 16), (supplied, 32)]:
        assert (await engine.generate(longer, input_embeddings=again, **GREEDY)).usage.cached_tokens == cached


async def test_placeholders_expand_in_order_and_positions_count_from_before(engine):
    a, b, c, d = (noise(rows, HIDDEN, seed=rows) for rows in (3, 20, 1, 2))
    supplied = [
        InputEmbedding(vectors=a, placeholder="<s>"),
        InputEmbedding(vectors=d, placeholder="</s>"),
        InputEmbedding(2, c[0]),
        InputEmbedding(vectors=b, placeholder="<s>"),
    ]
    found = await engine.generate("<s>xy</s><s>", input_embeddings=supplied, **GREEDY)

    by_hand = [BOS] * 3 + await engine.tokenize("xy") + [EOS] * 2 + [BOS] * 20
    placed = [InputEmbedding(0, a), InputEmbedding(4, torch.cat([c, d, b]))]
    assert Answer.of(found) == Answer.of(await engine.generate(by_hand, input_embeddings=placed, **GREEDY))
    assert (found.prompt_token_ids, found.usage.prompt_tokens) == (by_hand, len(by_hand))


@pytest.mark.parametrize(
    "vectors",
    [
        noise(3, HIDDEN),
        noise(HIDDEN, 3).T,
        noise(3, HIDDEN).bfloat16().requires_grad_(),
        noise(3, HIDDEN).numpy(),
        noise(3, HIDDEN).numpy().astype(">f2")[::-1],
    ],
)
def test_a_span_keeps_its_own_copy(vectors):
    span, values = InputEmbedding(np.int64(1), vectors), vectors.tolist()
    with torch.no_grad():
        vectors *= 0
    assert span.vectors.tolist() == values
    with pytest.raises(ValueError, match="read-only"):
        span.vectors[0] = 0


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("Grüße </s>", {}),
        ([{"role": "user", "content": "Hi"}], {}),
        ([{"role": "assistant", "content": "Well"}], {"continue_final_message": True}),
    ],
)
async def test_tokenize_gives_the_ids_that_generate_reads_and_detokenize_undoes_it(engine, prompt, options):
    token_ids = await engine.tokenize(prompt, **options)
    assert token_ids == (await engine.generate(prompt, max_new_tokens=1, **options)).prompt_token_ids
    assert await engine.tokenize(await engine.detokenize(token_ids)) == token_ids
    bare = await engine.detokenize(np.array(token_ids), skip_special_tokens=True)
    assert await engine.tokenize(bare) == [token for token in token_ids if token not in (BOS, EOS)]
