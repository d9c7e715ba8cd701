"""`/v1/completions` through OpenAI's client, against the embedded engine."""

import pytest

from support.checkpoints import EOS, VOCAB_SIZE, random_tokens
from support.replies import saying

pytestmark = pytest.mark.filterwarnings(
    "ignore:deprecated:DeprecationWarning"
)  # So the client calls the route.

COLUMNS = "tokens", "token_logprobs", "top_logprobs", "text_offset"


async def joined(chunks):
    """The streamed choices by index, each as its text, its columns of log-probabilities and its endings."""
    choices = {}
    async for chunk in chunks:
        for choice in chunk.choices:
            text, columns, endings = choices.get(choice.index, ("", [[]] * len(COLUMNS), []))
            columns = [
                old + getattr(choice.logprobs, name) for old, name in zip(columns, COLUMNS, strict=True)
            ]
            endings += filter(None, [choice.finish_reason])
            choices[choice.index] = text + choice.text, columns, endings
    return choices


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("prompts", [["Once", "語 upon", "a"], [[5, 6, 7], [8]]], ids=["texts", "ids"])
async def test_each_prompt_has_its_n_choices_whole_and_streamed(api, model, engine, prompts, echo):
    expected = [
        await engine.generate(each, seed=3, num_return_sequences=3, max_new_tokens=16) for each in prompts
    ]
    request = {"model": model, "prompt": prompts, "seed": 3, "n": 3, "logprobs": 2, "echo": echo}
    whole = await api.completions.create(**request)

    wanted = []
    for result in expected:
        before = await engine.detokenize(result.prompt_token_ids) if echo else ""
        wanted += [(before + each.text, each.logprobs) for each in result.sequences]
    assert [choice.index for choice in whole.choices] == list(range(len(wanted)))
    assert len({choice.text for choice in whole.choices}) == len(wanted)
    for choice, (text, logprobs) in zip(whole.choices, wanted, strict=True):
        assert (choice.text, choice.logprobs.token_logprobs[-len(logprobs) :]) == (text, logprobs)
    assert whole.usage.prompt_tokens == sum(result.usage.prompt_tokens for result in expected)
    assert whole.usage.completion_tokens == sum(result.usage.output_tokens for result in expected)

    assert await joined(await api.completions.create(**request, stream=True)) == {
        each.index: (each.text, [getattr(each.logprobs, name) for name in COLUMNS], [each.finish_reason])
        for each in whole.choices
    }


@pytest.mark.parametrize(("max_tokens", "bias"), [(1, {}), (1, {str(EOS): 100}), (0, {})])
async def test_the_evaluation_harness_gets_each_prompts_scores(api, model, engine, max_tokens, bias):
    prompts = [random_tokens(count, seed=count) for count in (1, 9, 600)]
    reply = await api.completions.create(
        model=model,
        prompt=prompts,
        max_tokens=max_tokens,
        logit_bias=bias,
        temperature=0,
        logprobs=1,
        seed=1234,
        echo=True,
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        scored = await engine.generate(prompt, max_new_tokens=0, prompt_logprobs=True, top_logprobs=1)
        scores, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert len(scores) == len(tops) == len(prompt) + max_tokens
        assert scores[: len(prompt)] == scored.prompt_logprobs
        assert [top and max(top.values()) for top in tops[: len(prompt)]] == [
            top and max(top.values()) for top in scored.prompt_top_logprobs
        ]


async def test_offsets_point_at_each_token_and_half_characters_keep_their_bytes(api, model):
    reply = await api.completions.create(
        model=model, prompt="é a", echo=True, logprobs=0, extra_body=saying("語b")
    )
    (choice,) = reply.choices
    assert choice.text == "é a語b"
    halves = [f"bytes:\\x{byte:02x}" for byte in "é語".encode()]
    assert choice.logprobs.tokens[:8] == [*halves[:2], " ", "a", *halves[2:], "b"]
    assert choice.logprobs.text_offset[:8] == [0, 0, 1, 2, 3, 3, 3, 4]


async def test_a_stop_string_that_spans_tokens_is_never_sent(api, model):
    request = {"model": model, "prompt": "Hi", "stop": ["END"], "extra_body": saying("an EN then END no")}
    chunks = [chunk.choices[0] async for chunk in await api.completions.create(**request, stream=True)]
    (whole,) = (await api.completions.create(**request)).choices
    assert "".join(chunk.text for chunk in chunks) == whole.text == "an EN then "
    assert chunks[-1].stop_reason == whole.stop_reason == "END"


async def test_a_prompts_ids_and_scores_come_once(api, model, engine):
    extra = {"return_token_ids": True, "prompt_logprobs": True}
    reply = await api.completions.create(model=model, prompt="Once", n=2, extra_body=extra)
    expected = await engine.generate("Once", max_new_tokens=0, prompt_logprobs=True)
    assert [
        (each.model_extra.get("prompt_token_ids"), each.model_extra.get("prompt_logprobs"))
        for each in reply.choices
    ] == [
        (expected.prompt_token_ids, expected.prompt_logprobs),
        (None, None),
    ]


async def test_every_token_has_a_label_of_its_own(app):
    request = {"prompt": list(range(VOCAB_SIZE)), "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = (await app.post("/v1/completions", json=request)).json()["choices"]
    assert len(set(choice["logprobs"]["tokens"])) == VOCAB_SIZE
