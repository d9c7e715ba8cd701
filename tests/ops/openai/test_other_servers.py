"""Requests that were written for other servers get the answers of their plain equivalents."""

import json
from importlib.metadata import version

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from headrace.ops.http.app import create_app
from headrace.ops.openai.batch import Batch
from headrace.ops.openai.models import ServedModel
from headrace.ops.openai.protocol.foreign import IDLE, OFF
from support.checkpoints import CONTEXT
from support.replies import events

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}},
    "required": ["a"],
    "additionalProperties": False,
}
FUNCTION = {"name": "f", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
SEEDED = {"max_tokens": 24, "seed": 0, "return_token_ids": True}


def said(**more):
    return {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"} | more]}]}


HI, PROMPT = said() | SEEDED, {"prompt": "Hello"} | SEEDED


async def choices(client, route, body):
    reply = await client.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


async def chunks(client, route, body):
    return events((await client.post(route, json=body | {"stream": True})).content)[:-1]


async def test_other_spellings_give_the_same_answers(app):
    shown = {"tool_choice": "none"}
    for foreign, plain in [
        (dict.fromkeys(IDLE, "5m") | OFF, {}),
        (said(cache_control={"type": "ephemeral"}, id="lc_1", annotations=[], unset=None), {}),
        (shown | {"tools": [TOOL | {"cache_control": {"type": "ephemeral"}}]}, shown | {"tools": [TOOL]}),
        ({"guided_json": json.dumps(SCHEMA)}, {"structured_outputs": {"json": SCHEMA}}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"guided_json": SCHEMA}),
        ({"guided_regex": "[0-9]{3}"}, {"structured_outputs": {"regex": "[0-9]{3}"}}),
        ({"guided_choice": ["yes", "no"]}, {"structured_outputs": {"choice": ["yes", "no"]}}),
        ({"guided_grammar": 'root ::= "a" | "b"'}, {"guided_choice": ["a", "b"]}),
    ]:
        assert await choices(app, CHAT, HI | foreign) == await choices(app, CHAT, HI | plain), foreign


async def test_a_refusal_names_the_field_that_was_sent(app):
    for fields in [
        {"typical_p": 0.5},
        {"bad_words": ["x"]},
        {"guided_regex": "("},
        {"guided_choice": []},
        {"guided_json": SCHEMA, "guided_regex": "a"},
        {"guided_json": SCHEMA, "response_format": {"type": "json_object"}},
        {"prompt_logprobs": 21},
        {"prompt_logprobs": 1.0},
        {"suffix": "z"},
        {"functions": "f"},
        {"functions": [{}]},
        {"function_call": "required", "functions": [FUNCTION]},
        {"function_call": {"name": "g"}, "functions": [FUNCTION]},
        {"tools": [TOOL], "functions": [FUNCTION]},
    ]:
        error, name = (await app.post(CHAT, json=HI | fields)).json()["error"], next(iter(fields))
        assert (error["param"], name in error["message"]) == (name, True), error


async def test_a_count_of_prompt_logprobs_ranks_as_transformers_does(app, tiny):
    body = PROMPT | {"logprobs": 1, "echo": True}
    (ranked,) = await choices(app, COMPLETIONS, body | {"prompt_logprobs": 3})
    assert ranked["logprobs"] == (await choices(app, COMPLETIONS, body))[0]["logprobs"]
    tokens, (first, *positions) = ranked["prompt_token_ids"], ranked["prompt_logprobs"]
    with torch.no_grad():
        rows = AutoModelForCausalLM.from_pretrained(tiny)(torch.tensor([tokens])).logits[0].log_softmax(-1)
    assert first is None
    for token, position, row in zip(tokens[1:], positions, rows[:-1], strict=True):
        ranks = {token: None} | {each: rank for rank, each in enumerate(row.topk(3).indices.tolist(), 1)}
        assert [(int(key), entry["rank"]) for key, entry in position.items()] == list(ranks.items())
        assert [entry["logprob"] for entry in position.values()] == pytest.approx(
            row[[*ranks]].tolist(), abs=1e-2
        )
    assert "".join(next(iter(each.values()))["decoded_token"] for each in positions) == "ello"

    body = HI | {"logprobs": True, "top_logprobs": 2}
    plain = await choices(app, CHAT, body | {"prompt_logprobs": True})
    alone = (await app.post(CHAT, json=body | {"prompt_logprobs": 0})).json()
    scores = [[entry["logprob"] for entry in each.values()] for each in alone["prompt_logprobs"][1:]]
    assert scores == [[score] for score in plain[0].pop("prompt_logprobs")[1:]]
    assert await choices(app, CHAT, body | {"prompt_logprobs": 5}) == plain


async def test_each_chunk_can_count_its_choices_tokens(app):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *running, last = await chunks(app, CHAT, HI | {"n": 2, "stream_options": options})
    counts, prompt = [0, 0], last["usage"]["prompt_tokens"]
    for chunk in running:
        (choice,) = chunk["choices"]
        counts[choice["index"]] += len(choice.get("token_ids", ()))
        so_far = counts[choice["index"]]
        assert chunk["usage"] == {
            "prompt_tokens": prompt,
            "completion_tokens": so_far,
            "total_tokens": prompt + so_far,
        }
    assert sum(counts) == last["usage"]["completion_tokens"] > 0


async def test_an_echo_repeats_what_truncation_has_left(app):
    body = PROMPT | {"echo": True, "logprobs": 0}
    cut = await choices(app, COMPLETIONS, body | {"truncate_prompt_tokens": 3})
    assert cut == await choices(app, COMPLETIONS, body | {"prompt": "llo"})


async def test_legacy_functions_are_tools(app):
    call = {"name": "f", "arguments": '{"a": true}'}
    old = [{"role": "assistant", "function_call": call}, {"role": "function", "name": "f", "content": "1"}]
    new = [
        {"role": "assistant", "tool_calls": [{"id": "call00001", "type": "function", "function": call}]},
        {"role": "tool", "name": "f", "tool_call_id": "call00001", "content": "1"},
    ]
    body = HI | {"max_tokens": 200}
    legacy = body | {
        "messages": HI["messages"] + old,
        "functions": [FUNCTION],
        "function_call": {"name": "f"},
    }
    modern = body | {"messages": HI["messages"] + new, "tools": [TOOL], "tool_choice": TOOL}
    (answer,), (expected,) = await choices(app, CHAT, legacy), await choices(app, CHAT, modern)
    function = expected["message"].pop("tool_calls")[0]["function"]
    expected["message"]["function_call"] = function
    assert answer == expected | {"finish_reason": "function_call"}

    streamed = [chunk["choices"][0] for chunk in await chunks(app, CHAT, legacy)]
    pieces = [each["delta"].get("function_call", {}) for each in streamed]
    assert {key: "".join(piece.get(key, "") for piece in pieces) for key in function} == function
    assert streamed[-1]["finish_reason"] == "function_call"


async def test_unknown_fields_are_dropped_and_reported_if_the_operator_asks(app, engine, tmp_path, caplog):
    transport = httpx.ASGITransport(create_app(engine, ignore_unknown_fields=True))
    lenient = httpx.AsyncClient(transport=transport, base_url="http://localhost")
    odd, names = HI | said(shade=1) | {"colour": "red"}, ["colour", "messages[].content[].shade"]
    expected = await choices(app, CHAT, HI)
    assert await choices(lenient, CHAT, odd) == expected
    assert await chunks(lenient, CHAT, HI | {"stream_options": {"tint": 1}})
    assert [each.fields for each in caplog.records if hasattr(each, "fields")] == [
        names,
        ["stream_options.tint"],
    ]
    for fields in ({"audio": {}}, {"typical_p": 0.5}, {"temperature": "hot"}):
        assert (await lenient.post(CHAT, json=odd | fields)).json()["error"]["param"] in fields

    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"custom_id": "a", "url": CHAT, "body": odd | {"functions": []}}))
    with Batch.open(source, output, ignore_unknown_fields=True) as batch:
        await batch.run(ServedModel(engine), 1)
    assert json.loads(output.read_text())["response"]["body"]["choices"] == expected
    assert batch.counts.ignored_fields == set(names)


async def test_the_tokenizer_and_the_release_can_be_asked_for(app, tiny):
    tokenizer, info = AutoTokenizer.from_pretrained(tiny), (await app.get("/tokenizer_info")).json()
    for name in ("bos_token", "eos_token", "pad_token", "chat_template"):
        assert info[name] == getattr(tokenizer, name)
    for text in ("", info["eos_token"], "x" * 2 * CONTEXT):  # An evaluation cuts a document up by its tokens.
        reply = await app.post("/tokenize", json={"prompt": text, "add_special_tokens": False})
        assert reply.json()["tokens"] == tokenizer.encode(text, add_special_tokens=False)
    assert (await app.get("/version")).json() == {"version": version("headrace")}
