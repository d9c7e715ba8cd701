"""What `generate` and `stream` give back."""

import asyncio
import json
import math
import shutil

import pytest
import torch

from headrace.pipeline import Engine, GenerationConfig, InvalidRequest, LoadError, RequestFailed, Usage
from support.checkpoints import BOS, CONTEXT, EOS, byte_tokenizer, random_model, random_tokens, save
from support.steering import Script

encode = byte_tokenizer().encode


def saying(text):
    return {"logits_processors": [Script(encode(text))]}


async def first(engine, prompt="Hello", **options):
    return (await engine.generate(prompt, **options)).sequences[0]


async def test_updates_join_to_the_unstreamed_result(engine):
    options = {"num_return_sequences": 6, "max_new_tokens": 60, "seed": 1, "top_logprobs": 2, "stop": "a"}
    whole = await engine.generate("Hello", request_id="mine", **options)
    async with engine.stream("Hello", request_id="mine", **options) as stream:
        updates = [update async for update in stream]
        assert await stream.result() == whole
    assert stream.request_id == whole.request_id == "mine"
    for sequence in whole.sequences:
        own = [update for update in updates if update.index == sequence.index]
        assert "".join(update.text for update in own) == sequence.text
        for field in ("token_ids", "logprobs", "top_logprobs"):
            assert [item for update in own for item in getattr(update, field)] == getattr(sequence, field)
        assert [update.finish_reason for update in own] == [None] * (len(own) - 1) + [sequence.finish_reason]


async def test_a_slow_caller_gets_merged_updates(engine):
    async with engine.stream("Hello", **saying("語 wheel</s>")) as stream:
        await stream.result()
        assert [update.text async for update in stream] == ["語 wheel"]


@pytest.mark.parametrize(
    ("options", "text", "tokens", "finish_reason", "stop_reason"),
    [
        ({}, "one 語 two", 12, "stop", EOS),
        ({"max_new_tokens": 12}, "one 語 two", 12, "stop", EOS),
        ({"max_new_tokens": 0}, "", 0, "length", None),
        ({"max_new_tokens": 6}, "one ", 6, "length", None),
        ({"stop": "語 t"}, "one ", 9, "stop", "語 t"),
        ({"stop": "語 t", "max_new_tokens": 9}, "one ", 9, "stop", "語 t"),
        ({"stop": "語 t", "max_new_tokens": 8}, "one 語 ", 8, "length", None),
        ({"stop": ["two!", "Hello", "lo one"]}, "one 語 two", 12, "stop", EOS),
        ({"stop": " ", "min_new_tokens": 5}, "one 語", 8, "stop", " "),
        ({"stop_token_ids": encode("e")}, "on", 3, "stop", *encode("e")),
        ({"ignore_eos": True, "max_new_tokens": 14}, "one 語 two!!", 14, "length", None),
        ({"ignore_eos": True, "stop_token_ids": encode("!")}, "one 語 two", 13, "stop", *encode("!")),
        ({"ignore_eos": True, "skip_special_tokens": False, "stop": "!"}, "one 語 two</s>", 13, "stop", "!"),
    ],
)
async def test_endings(engine, options, text, tokens, finish_reason, stop_reason):
    sequence = await first(engine, **saying("one 語 two</s>!"), **options)
    assert (sequence.text, sequence.finish_reason, sequence.stop_reason) == (text, finish_reason, stop_reason)
    assert sequence.token_ids == encode("one 語 two</s>!!")[:tokens]


@pytest.mark.parametrize("token", [EOS, 7])
async def test_min_new_tokens_puts_off_a_stop_token(engine, token):
    sequence = await first(engine, logit_bias={token: 100}, stop_token_ids=[7], min_new_tokens=5)
    assert (len(sequence.token_ids), sequence.stop_reason) == (6, token)


async def test_output_runs_to_the_end_of_the_context_or_the_cache(tiny, engine):
    assert len((await first(engine, random_tokens(CONTEXT - 3), ignore_eos=True)).token_ids) == 3
    async with Engine.open(tiny, kv_cache_tokens=32) as small:
        assert len((await first(small, random_tokens(20), ignore_eos=True)).token_ids) == 12


async def test_log_probabilities_are_the_models_own(tiny):
    prompt = random_tokens(70)
    options = {"temperature": 0.5, "repetition_penalty": 2, "max_new_tokens": 5, "ignore_eos": True}
    async with Engine.open(tiny, kv_cache_tokens=256, max_step_tokens=32) as engine:
        result = await engine.generate(prompt, prompt_logprobs=True, top_logprobs=3, seed=0, **options)
    (sequence,) = result.sequences
    tokens = prompt + sequence.token_ids
    with torch.no_grad():
        exact = random_model()(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    assert result.prompt_logprobs[0] is result.prompt_top_logprobs[0] is None
    chosen = exact[range(len(exact)), tokens[1:]].tolist()
    assert result.prompt_logprobs[1:] + sequence.logprobs == pytest.approx(chosen, abs=1e-4)
    assert sequence.cum_logprob == math.fsum(sequence.logprobs)
    for top, row in zip(result.prompt_top_logprobs[1:] + sequence.top_logprobs, exact, strict=True):
        assert list(top) == row.topk(3).indices.tolist()
        assert list(top.values()) == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)


async def test_processed_log_probabilities_are_of_what_was_sampled(engine):
    options = {"temperature": 0.5, "top_k": 3, "max_new_tokens": 1}
    (raw,) = (await first(engine, top_logprobs=3, **options)).top_logprobs
    (processed,) = (await first(engine, top_logprobs=5, logprobs_mode="processed", **options)).top_logprobs
    exact = (torch.tensor(list(raw.values())) / 0.5).log_softmax(0).tolist()
    assert processed == pytest.approx(dict(zip(raw, exact, strict=True)), abs=1e-5)


async def test_every_form_of_a_prompt_gives_the_same_answer(engine):
    text = "<s>user\nHi</s><s>assistant\n"
    forms = [[{"role": "user", "content": "Hi"}], text, encode(text), torch.tensor(encode(text))]
    results = [await engine.generate(form, max_new_tokens=4, seed=0) for form in forms]
    for result in results:
        assert (result.prompt_token_ids, result.sequences) == (encode(text), results[0].sequences)


async def test_a_final_message_can_be_continued(engine):
    messages = [{"role": "assistant", "content": "Once"}]
    result = await engine.generate(messages, continue_final_message=True, max_new_tokens=0)
    assert result.prompt_token_ids == [BOS, *encode("assistant\nOnce")]


async def test_usage_and_stats_count_the_same_tokens(engine):
    prompt, options = random_tokens(40), {"max_new_tokens": 3, "ignore_eos": True, "num_return_sequences": 2}
    variants = [{}, {}, {"reuse_cache": False}, {"cache_salt": "other"}]
    usages = [(await engine.generate(prompt, **options, **variant)).usage for variant in variants]
    assert usages == [Usage(prompt_tokens=40, cached_tokens=n, output_tokens=6) for n in (0, 32, 0, 0)]
    stats = engine.stats()
    assert (stats.prompt_tokens, stats.cached_tokens, stats.output_tokens) == (160, 32, 24)
    assert stats.requests_running == stats.requests_waiting == stats.blocks_used == 0


@pytest.mark.parametrize("method", ["start", "apply", "advance"])
async def test_a_processor_that_raises_fails_only_its_request(engine, method):
    broken = Script([1])
    setattr(broken, method, lambda *arguments: 1 / 0)
    options = {"max_new_tokens": 8, "seed": 0}
    failure, to_device_of = await asyncio.gather(
        first(engine, logits_processors=[broken], **options), first(engine, **options), return_exceptions=True
    )
    assert isinstance(failure, RequestFailed)
    assert isinstance(failure.__cause__, ZeroDivisionError)
    assert to_device_of == await first(engine, **options)


def with_defaults(tiny, folder, **defaults):
    shutil.copytree(tiny, folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder


async def test_keywords_go_over_a_config_and_that_over_the_checkpoint(tiny, tmp_path, engine):
    async def tokens(engine, config=None, **options):
        return (await first(engine, config=config, max_new_tokens=12, seed=0, **options)).token_ids

    neutral, narrow, wider = [await tokens(engine, top_k=top_k) for top_k in (0, 1, 5)]
    assert neutral != narrow != wider != neutral
    folder = with_defaults(tiny, tmp_path, top_k=1, max_new_tokens=1)
    async with Engine.open(folder, kv_cache_tokens=256) as inheriting:
        assert await tokens(inheriting) == await tokens(inheriting, top_k=None) == narrow
        assert await tokens(inheriting, GenerationConfig(top_k=5), top_k=None) == wider
        assert await tokens(inheriting, GenerationConfig(top_k=5), top_k=0) == neutral
    async with Engine.open(folder, kv_cache_tokens=256, generation_defaults="neutral") as ignoring:
        assert await tokens(ignoring) == neutral


async def test_every_end_token_of_the_checkpoint_stops(tiny, tmp_path):
    async with Engine.open(with_defaults(tiny, tmp_path, eos_token_id=[5, 6]), kv_cache_tokens=64) as engine:
        assert [(await first(engine, logit_bias={end: 100})).stop_reason for end in (5, 6)] == [5, 6]


async def test_a_bad_checkpoint_default_is_found_on_opening(tiny, tmp_path):
    with pytest.raises(LoadError, match=r"generation_config\.json, top_p is 7"):
        async with Engine.open(with_defaults(tiny, tmp_path, top_p=7), kv_cache_tokens=64):
            pass


async def test_a_checkpoint_without_a_tokenizer_takes_token_ids(tmp_path, engine):
    options = {"prompt": [1, 2], "max_new_tokens": 4, "seed": 0}
    async with Engine.open(save(random_model(), tmp_path, tokenizer=False), kv_cache_tokens=64) as bare:
        sequence = await first(bare, **options)
        assert (sequence.text, sequence.token_ids) == ("", (await first(engine, **options)).token_ids)
        for needs_text in ({"prompt": "Hi"}, {"stop": "."}):
            with pytest.raises(InvalidRequest, match="tokenizer"):
                await first(bare, **options | needs_text)
