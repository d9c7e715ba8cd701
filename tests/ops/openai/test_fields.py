"""What a request may hold, and what the OpenAPI page says of that."""

import re

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionParams

from headrace.ops.openai.completions import MAX_PROMPTS
from headrace.ops.openai.protocol.options import HTTP_NAMES
from headrace.ops.openai.protocol.requests import ChatRequest
from headrace.pipeline import GenerationConfig
from support.checkpoints import CONTEXT
from support.replies import events, strict

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
LEAST = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "seed": 0},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 4, "seed": 0},
}


def schema(inner):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": inner}}}


@pytest.mark.parametrize(("route", "params"), [(CHAT, ChatParams), (COMPLETIONS, CompletionParams)])
async def test_each_field_of_openais_and_of_the_engines_is_described_and_may_be_null(client, route, params):
    response = await client.get("/openapi.json")
    spec = response.json()
    schemas = spec["components"]["schemas"]
    assert set(re.findall('"#/components/schemas/([^"]+)"', response.text)) <= schemas.keys()
    body = spec["paths"][route]["post"]["requestBody"]["content"]["application/json"]
    described = schemas[body["schema"]["$ref"].rpartition("/")[2]]["properties"]
    options = {HTTP_NAMES.get(name, name) for name in GenerationConfig.model_fields}
    names = options | params.__annotations__.keys()
    assert names - described.keys() <= {
        "logits_processors",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "top_logprobs",
        *ChatRequest.refused,
    }

    nulls = dict.fromkeys([*described, *params.__annotations__])
    plain, padded = [await client.post(route, json=each | LEAST[route]) for each in ({}, nulls)]
    assert padded.json()["choices"] == plain.json()["choices"]
    assert (await client.post(route, json=body["example"])).status_code == 200


async def test_fields_that_cannot_change_the_result_do_not(client):
    idle = {
        "user": "u",
        "metadata": {"a": "b"},
        "store": True,
        "service_tier": "flex",
        "prompt_cache_key": "k",
    }
    idle |= {"modalities": ["text"], "tools": [], "stop": [], "add_generation_prompt": True}
    plain, padded = [await client.post(CHAT, json=LEAST[CHAT] | each) for each in ({}, idle)]
    assert padded.json()["choices"] == plain.json()["choices"]


REFUSED = [
    *((CHAT, {name: "x"}, name) for name in ChatRequest.refused),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
    (CHAT, {"verbosity": "low"}, "verbosity"),
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": "Hi"}, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": ""}] * (CONTEXT + 1)}, "messages"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"function": 1}]}]}, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages"),
    (CHAT, {"prompt": "Hi"}, "prompt"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
    (CHAT, {"max_completion_tokens": 5}, "max_tokens"),
    (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    (CHAT, {"stream_options": {"include_usage": True}}, "stream_options"),
    (CHAT, {"stream_options": {"usage": True}, "stream": True}, "stream_options"),
    (CHAT, {"n": 4097}, "n"),
    (CHAT, {"stop": ["x"] * 257}, "stop"),
    (CHAT, schema({}), "response_format"),
    (CHAT, schema({"type": "nothing"}), "response_format"),
    (CHAT, schema({"const": "x" * 2**18}), "response_format"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (COMPLETIONS, {"suffix": "end", "echo": True}, "echo"),
    (COMPLETIONS, {"prompt": ["a" * 1000] * 50, "prompt_logprobs": 20}, "prompt_logprobs"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (COMPLETIONS, {"logprobs": True}, "logprobs"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": ["Hi", ""], "stream": True}, "prompt"),
    (COMPLETIONS, {"prompt": LEAST[CHAT]["messages"]}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * (MAX_PROMPTS + 1)}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * MAX_PROMPTS, "n": 33}, "n"),
    (COMPLETIONS, {"prompt": "a" * 992, "n": 256, "echo": True, "logprobs": 20}, "echo"),
    (COMPLETIONS, {"prompt": ["a", "b"], "return_hidden_states": True}, "return_hidden_states"),
    (COMPLETIONS, {"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
    (COMPLETIONS, {"logits_processors": []}, "logits_processors"),
]


async def test_what_cannot_be_honoured_is_refused_by_name(client):
    responses = [await client.post(route, json=LEAST[route] | fields) for route, fields, _ in REFUSED]
    assert [(each.status_code, each.json().get("error", {}).get("param")) for each in responses] == [
        (400, name) for _, _, name in REFUSED
    ]


async def test_a_body_that_could_not_be_echoed_is_refused(client):
    for body in (b'{"prompt": "\\ud800"}', b'{"prompt": "\xff"}', b'{"user": ' + b"[" * 10**5):
        response = await client.post(COMPLETIONS, content=body)
        assert (response.status_code, strict(response.content)["error"]["type"]) == (
            400,
            "invalid_request_error",
        )


EXTREMES = [
    {"temperature": 5e-324},
    {"temperature": 1e-40, "logprobs_mode": "processed"},
    {"temperature": 100, "top_p": 0, "min_p": 1, "top_k": 10**30},
    {
        "repetition_penalty": 0.01,
        "presence_penalty": -2,
        "frequency_penalty": 2,
        "no_repeat_ngram_size": 10**30,
    },
    {"logit_bias": dict.fromkeys(map(str, range(300)), -100), "logprobs_mode": "processed"},
    {"seed": 2**64 - 1, "timeout": 1e308},
    {"seed": -(2**63), "stop": "\x00"},
    {"num_beams": 2, "length_penalty": -10},
]


async def test_extreme_values_give_strict_json(client):
    for extreme in EXTREMES:
        request = LEAST[CHAT] | {"logprobs": True, "top_logprobs": 20} | extreme
        whole = strict((await client.post(CHAT, json=request)).content)
        assert "choices" in whole, (extreme, whole)
        entries = whole["choices"][0]["logprobs"]["content"]
        assert all(
            -9999 <= top["logprob"] <= 0 for entry in entries for top in [entry, *entry["top_logprobs"]]
        )
        _, *chunks, done = events((await client.post(CHAT, json=request | {"stream": True})).content)
        assert [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]] == entries
        assert done == "[DONE]"


async def test_a_reply_has_the_served_name_that_was_asked_for(app, engine):
    assert [card["id"] for card in (await app.get("/v1/models")).json()["data"]] == ["first", "org/second"]
    assert (await app.get("/v1/models/org/second")).json()["max_model_len"] == CONTEXT
    for asked, named in [(None, "first"), ("org/second", "org/second"), (engine.info.model, None)]:
        assert (await app.post(CHAT, json=LEAST[CHAT] | {"model": asked})).json().get("model") == named


async def test_detokenize_undoes_tokenize(client):
    tokens = (await client.post("/tokenize", json={"prompt": "<s>é語"})).json()["tokens"]
    for skip, text in [(None, "<s>é語"), (True, "é語")]:
        reply = await client.post("/detokenize", json={"tokens": tokens, "skip_special_tokens": skip})
        assert reply.json() == {"prompt": text}
    for tokens in (None, 5, "text", [-1], [1.5]):
        assert (await client.post("/detokenize", json={"tokens": tokens})).json()["error"][
            "param"
        ] == "tokens"
