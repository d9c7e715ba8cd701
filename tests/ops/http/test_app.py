import asyncio
import json

import httpx
import openai
import psutil
import pytest

from headrace.ops.http.app import create_app
from headrace.ops.server.wire import MAX_BODY_BYTES
from headrace.pipeline import Engine
from support.checkpoints import CONTEXT, VOCAB_SIZE
from support.sameness import until_idle
from support.steering import Gate
from support.waiting import until

ROUTE = "/v1/completions"


def embedded_client(engine):
    return httpx.AsyncClient(transport=httpx.ASGITransport(create_app(engine)), base_url="http://localhost")


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The client says so of this route.
async def test_openais_client_gets_the_engines_answers_whole_and_streamed(server, client, engine):
    api = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=client)
    (model,) = (await api.models.list()).data
    shared = {"prompt": "Once", "seed": 5}
    expected = await engine.generate(**shared, num_return_sequences=3, max_new_tokens=16, logit_bias={70: 3})
    request = shared | {"model": model.id, "n": 3, "logit_bias": {"70": 3}}

    whole = await api.completions.create(**request, extra_body={"return_token_ids": True})
    assert [(each.text, each.token_ids, each.cum_logprob, each.finish_reason) for each in whole.choices] == [
        (each.text, list(each.token_ids), each.cum_logprob, each.finish_reason) for each in expected.sequences
    ]
    assert whole.usage.total_tokens == expected.usage.prompt_tokens + expected.usage.output_tokens

    texts = [""] * 3
    async for chunk in await api.completions.create(**request, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [each.text for each in expected.sequences]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": "x" * (CONTEXT + 1)}, "prompt"),
        ({"prompt": [VOCAB_SIZE]}, "prompt"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperture": 1}, "temperture"),
    ],
)
async def test_a_bad_field_is_a_400_that_names_it(client, fields, named, stream):
    response = await client.post(ROUTE, json={"prompt": "Hi", "stream": stream} | fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


async def test_what_is_too_long_has_openais_code(client):
    chat, message = "/v1/chat/completions", {"role": "user", "content": "x"}
    for route, fields in [
        (ROUTE, {"prompt": [1] * (CONTEXT + 1)}),
        (ROUTE, {"prompt": "x" * CONTEXT * 100}),
        (ROUTE, {"prompt": "x", "max_tokens": CONTEXT}),
        (chat, {"messages": [message] * CONTEXT}),
        (chat, {"messages": [message] * (CONTEXT + 1), "stream": True}),
    ]:
        response = await client.post(route, json=fields)
        assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
        # LangChain looks for the first of these, and LiteLLM for the second.
        for words in ("context_length_exceeded", f"This model's maximum context length is {CONTEXT:,}"):
            assert words in response.json()["error"]["message"]
    assert (await client.post(ROUTE, json={"prompt": ""})).json()["error"]["code"] is None


async def test_a_missing_route_points_to_the_others_and_a_missing_catalog_does_not(client):
    assert "/v1/chat/completions" in (await client.post("/chat/completions")).json()["error"]["message"]
    missing = await client.delete("/v1/catalogs/none", headers={"Authorization": "Bearer secret"})
    assert "no catalog" in missing.json()["error"]["message"]


async def test_a_server_compiles_formats_in_a_child_process(client, server):
    await client.post(ROUTE, json={"prompt": "Hi", "structured_outputs": {"regex": "child"}})
    assert psutil.Process(server.process.pid).children()


async def test_other_refusals_have_their_status_and_openais_shape(client):
    for status, body in [
        (400, b"{"),
        (400, b"[]"),
        (400, b'{"prompt": "Hi", "top_p": NaN}'),
        (404, b'{"prompt": "Hi", "model": "another"}'),
        (413, b" " * (MAX_BODY_BYTES + 1)),
    ]:
        response = await client.post(ROUTE, content=body)
        assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")
    assert (await client.get(ROUTE)).headers["allow"] == "POST"
    assert (await client.get("/health")).status_code == 200


async def test_a_full_engine_is_a_429_and_a_closed_one_a_503(tiny):
    async with Engine.open(tiny, kv_cache_tokens=1024, max_requests=1) as engine:
        client = embedded_client(engine)
        with Gate() as gate:
            held = asyncio.create_task(engine.generate("Hi", max_new_tokens=1, logits_processors=[gate]))
            await gate.reached.wait()
            response = await client.post(ROUTE, json={"prompt": "Hi", "stream": True})
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        await held
        await until_idle(engine)
        assert (await client.post(ROUTE, json={"prompt": "Hi"})).status_code == 200
    assert (await client.post(ROUTE, json={"prompt": "Hi"})).status_code == 503


@pytest.mark.parametrize("moment", ["in the body", "awaiting the whole", "in the stream"])
async def test_a_client_that_leaves_frees_its_request(engine, moment):
    fields = {"prompt": "Hi", "max_tokens": 1000, "ignore_eos": True, "stream": moment == "in the stream"}
    unsent = [{"type": "http.request", "body": json.dumps(fields).encode(), "more_body": "body" in moment}]

    async def receive():
        if unsent:
            return unsent.pop()
        await until(lambda: "body" in moment or engine.stats().output_tokens)
        return {"type": "http.disconnect"}

    async def send(message):
        pass

    scope = {"type": "http", "method": "POST", "path": ROUTE, "headers": [], "query_string": b""}
    await create_app(engine)(scope, receive, send)
    assert (await until_idle(engine)).output_tokens < 20


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"num_beams": 4, "n": 2}, {"num_beams": 4, "num_return_sequences": 2}),
        ({"use_beam_search": True, "n": 3}, {"num_beams": 3, "num_return_sequences": 3}),
        ({"use_beam_search": True, "num_beams": 5}, {"num_beams": 5}),
        ({"use_beam_search": True}, {"variable_num_beams": [1]}),
    ],
)
async def test_beams_are_the_engines(engine, fields, options):
    expected = await engine.generate("Hi", max_new_tokens=16, **options)
    response = await embedded_client(engine).post(ROUTE, json={"prompt": "Hi"} | fields)
    assert [(each["text"], each["score"]) for each in response.json()["choices"]] == [
        (each.text, each.score) for each in expected.sequences
    ]
