"""Options that other servers have. Each gives what the plain request that it stands for gives."""

import pytest
import torch

from headrace.pipeline import Engine, InputEmbedding, InvalidRequest
from support.checkpoints import CONTEXT, byte_tokenizer, random_model, random_tokens
from support.handover import split

SHORT = {"max_new_tokens": 6, "seed": 3, "ignore_eos": True}
# Each has a family's tokens, and its prompt for the prefix "a{0}" and the suffix "z".
LAYOUTS = [
    (
        ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"],
        "<|fim_prefix|>a{0}<|fim_suffix|>z<|fim_middle|>",
    ),
    (["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], "[SUFFIX]z[PREFIX]a{0}"),
]


class OnlyThese:
    def __init__(self, tokens):
        self.tokens = tokens

    def start(self, prompt):
        return None

    def apply(self, states, logits):
        logits[:, [token for token in range(logits.shape[1]) if token not in self.tokens]] = -torch.inf

    def advance(self, state, token):
        return None


@pytest.mark.parametrize("more", [{}, {"num_beams": 3}, {"structured_outputs": {"regex": "[a-z]+"}}])
async def test_allowed_tokens_are_a_mask(engine, more):
    allowed = [*range(64, 70), 64, 299]
    options = {"max_new_tokens": 6, "seed": 3, "num_return_sequences": 2, "logprobs_mode": "processed"} | more
    given = await engine.generate("Hi", allowed_token_ids=allowed, **options)
    masked = await engine.generate("Hi", logits_processors=[OnlyThese(allowed)], **options)
    assert given.sequences == masked.sequences


async def test_a_stop_stays_in_the_text_if_asked(engine):
    (comma,) = await engine.tokenize(",")
    saying = {"structured_outputs": {"choice": ["one, two"]}, "include_stop_str_in_output": True}
    for options, text in [
        ({"stop": ["e, t", "wo"]}, "one, t"),
        ({"stop": "e, t", "num_beams": 2}, "one, t"),
        ({"stop_token_ids": [comma], "stop": "e!"}, "one,"),
        ({}, "one, two"),
        ({"skip_special_tokens": False}, "one, two</s>"),
    ]:
        assert (await engine.generate("Hi", **saying, **options)).sequences[0].text == text


async def test_a_truncated_prompt_is_its_slice(engine):
    tokens, text, chat = (
        random_tokens(2 * CONTEXT),
        "xy" * 40 * CONTEXT,
        [{"role": "user", "content": "Hello"}],
    )
    for prompt, options, kept in [
        (tokens, {"truncate_prompt_tokens": 5}, tokens[-5:]),
        (tokens, {"truncate_prompt_tokens": 5, "truncation_side": "right"}, tokens[:5]),
        (tokens, {"truncate_prompt_tokens": -1}, tokens[-(CONTEXT - 6) :]),
        (tokens[:3], {"truncate_prompt_tokens": 5}, tokens[:3]),
        (f"{text}end", {"truncate_prompt_tokens": 4}, await engine.tokenize("yend")),
        (chat, {"truncate_prompt_tokens": 7}, (await engine.tokenize(chat))[-7:]),
    ]:
        cut, plain = await engine.generate(prompt, **options, **SHORT), await engine.generate(kept, **SHORT)
        assert (cut.prompt_token_ids, cut.sequences[0].token_ids) == (kept, plain.sequences[0].token_ids)


@pytest.mark.parametrize(("tokens", "laid_out"), LAYOUTS)
async def test_a_suffix_is_laid_out_with_the_models_own_tokens(tmp_path, tokens, laid_out):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([*tokens, "<|file_sep|>"])
    tokenizer.save_pretrained(tmp_path)
    random_model().save_pretrained(tmp_path)
    end = tokenizer.convert_tokens_to_ids("<|file_sep|>")
    async with split(tmp_path, {}) as both:
        ending = {"logit_bias": {end: 100}, "min_new_tokens": 3, "max_new_tokens": 6}
        result = await both.engine.generate("a{0}", suffix="z", **ending)
        assert result.prompt_token_ids == tokenizer(laid_out).input_ids
        assert (result.sequences[0].stop_reason, result.usage.output_tokens, both.totals.handovers) == (
            end,
            4,
            1,
        )
        empty = await both.engine.generate("", suffix="z", max_new_tokens=1)
        assert empty.prompt_token_ids == tokenizer(laid_out.replace("a{0}", "")).input_ids


async def test_what_cannot_be_honoured_is_refused_by_name(engine):
    span = InputEmbedding(0, torch.zeros(engine.info.hidden_size))
    for prompt, options in [
        ("Hi", {"allowed_token_ids": []}),
        ("Hi", {"allowed_token_ids": [engine.info.vocab_size]}),
        ("Hi", {"truncate_prompt_tokens": 0}),
        ("Hi", {"truncate_prompt_tokens": 1, "suffix": "z"}),
        ("Hi", {"truncate_prompt_tokens": 1, "input_embeddings": [span]}),
        ("Hi", {"suffix": "z"}),
        ([1], {"suffix": "z"}),
    ]:
        with pytest.raises(InvalidRequest) as refusal:
            await engine.generate(prompt, **options)
        assert refusal.value.field == next(iter(options))


async def test_a_capped_request_gets_all_the_room_there_is(tiny):
    async with Engine.open(tiny, max_model_len=40, kv_cache_tokens=64, cap_max_tokens=True) as engine:
        for sequences in (1, 4):  # The context bounds the one, and the cache the four.
            options = {"seed": 1, "ignore_eos": True, "num_return_sequences": sequences}
            capped = await engine.generate("Hello", max_new_tokens=35 + (sequences == 1), **options)
            assert capped.sequences == (await engine.generate("Hello", **options)).sequences
        assert (await engine.generate("Hello", **SHORT)).usage.output_tokens == 6
        for prompt, options in [([1] * 40, {}), ("Hello", {"min_new_tokens": 36})]:
            with pytest.raises(InvalidRequest, match="takes 40"):
                await engine.generate(prompt, max_new_tokens=99, **options)
