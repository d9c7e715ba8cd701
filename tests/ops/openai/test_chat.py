"""`/v1/chat/completions` through OpenAI's client, against the embedded engine."""

import asyncio
import json

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.replies import events, saying

HELLO = [{"role": "user", "content": "Hi"}]
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ['Zü"rich', "東京"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS, "strict": True}}


def summary(choice):
    scores = [
        (entry.token, entry.logprob, entry.bytes, entry.top_logprobs) for entry in choice.logprobs.content
    ]
    return choice.index, choice.message.role, choice.message.content, choice.finish_reason, scores


async def streamed(api, **request):
    """What the client's own helper puts together from the chunks."""
    async with api.chat.completions.stream(**request) as stream:
        await stream.until_done()
        return stream.current_completion_snapshot


async def test_seeded_choices_are_the_engines_whole_and_streamed(api, model, engine):
    expected = await engine.generate(HELLO, seed=1, num_return_sequences=4, max_new_tokens=12, top_logprobs=3)
    request = {"model": model, "messages": HELLO, "seed": 1, "n": 4, "max_completion_tokens": 12}
    request |= {"logprobs": True, "top_logprobs": 3}
    whole = await api.chat.completions.create(**request)
    ChatCompletion.model_validate(whole.model_dump())
    assert len({choice.message.content for choice in whole.choices}) == 4
    for choice, sequence in zip(whole.choices, expected.sequences, strict=True):
        assert (choice.message.content, choice.finish_reason) == (sequence.text, sequence.finish_reason)
        assert [entry.logprob for entry in choice.logprobs.content] == sequence.logprobs
        assert [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content] == [
            list(top.values()) for top in sequence.top_logprobs
        ]
    assert list(map(summary, (await streamed(api, **request)).choices)) == list(map(summary, whole.choices))


async def test_the_bytes_of_split_characters_join_to_the_content(api, model):
    request = {"model": model, "messages": HELLO, "logprobs": True, "extra_body": saying("é🌊 語")}
    for reply in (await api.chat.completions.create(**request), await streamed(api, **request)):
        (choice,) = reply.choices
        data = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
        assert data.decode() == choice.message.content == "é🌊 語"


@pytest.mark.parametrize("extra", [{}, {"return_hidden_states": True}, {"max_tokens": 0}, {"num_beams": 3}])
async def test_usage_is_the_last_chunk_and_only_that(client, extra):
    request = {"messages": HELLO, "n": 2, "seed": 0, "max_tokens": 5, "reuse_cache": False} | extra
    whole = (await client.post("/v1/chat/completions", json=request)).json()
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last, done = events((await client.post("/v1/chat/completions", json=request)).content)
    assert (last["choices"], last["usage"], done) == ([], whole["usage"], "[DONE]")
    assert {ChatCompletionChunk.model_validate(chunk).usage for chunk in chunks} == {None}
    assert sum(bool(choice["finish_reason"]) for chunk in chunks for choice in chunk["choices"]) == 2


async def test_a_call_joins_to_json_and_goes_back_as_it_came(api, model):
    choice = {"type": "function", "function": {"name": "weather"}}
    request = {
        "model": model,
        "messages": HELLO,
        "tools": [WEATHER],
        "tool_choice": choice,
        "seed": 2,
        "n": 2,
    }
    whole, pieced = await api.chat.completions.create(**request), await streamed(api, **request)
    for one, other in zip(whole.choices, pieced.choices, strict=True):
        (call,), (twin,) = one.message.tool_calls, other.message.tool_calls
        assert (one.finish_reason, other.finish_reason, one.message.content) == (
            "tool_calls",
            "tool_calls",
            None,
        )
        assert (call.function.name, call.function.arguments) == (twin.function.name, twin.function.arguments)
        assert json.loads(call.function.arguments)["city"] in PARAMETERS["properties"]["city"]["enum"]

    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    prompts = []
    for sent in (one.message, one.message.model_dump(), other.message.model_dump()):
        messages = [*HELLO, sent, result]
        reply = await api.chat.completions.create(
            model=model, messages=messages, max_tokens=1, extra_body={"return_token_ids": True}
        )
        prompts.append(reply.choices[0].prompt_token_ids)
    assert prompts[0] == prompts[1] == prompts[2]


async def test_two_live_requests_with_one_id_each_get_their_answer(api, model, engine):
    async def ask(seed):
        request = {"model": model, "messages": HELLO, "seed": seed, "max_tokens": 40}
        return await api.chat.completions.create(**request, extra_headers={"X-Request-Id": "same"})

    replies = await asyncio.gather(*map(ask, range(4)))
    assert len({reply.id for reply in replies}) == 4
    for seed, reply in enumerate(replies):
        expected = await engine.generate(HELLO, seed=seed, max_new_tokens=40)
        assert reply.choices[0].message.content == expected.sequences[0].text


async def test_the_client_raises_its_own_errors(api, model):
    with pytest.raises(openai.NotFoundError) as raised:
        await api.chat.completions.create(model="another", messages=HELLO)
    assert raised.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match=r"messages\[1\]") as raised:
        await api.chat.completions.create(model=model, messages=[*HELLO, {"role": "user"}], stream=True)
    assert raised.value.param == "messages"
    assert (await api.models.retrieve(model)).id == model
