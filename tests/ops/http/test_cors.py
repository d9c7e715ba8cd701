"""A browser gets the headers that it needs from an allowed origin, whatever the server answers."""

import httpx

from headrace.ops.http.app import create_app
from headrace.ops.http.cors import allowing_origins
from headrace.ops.http.middleware import AccessMiddleware
from headrace.ops.server.access import AccessControl
from headrace.ops.server.lifecycle import EngineBackend, EngineLifecycle

PAGE, ROUTE, ALLOWED = "https://app.example.com", "/v1/completions", "access-control-allow-origin"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type,x-stainless-os",
}


async def test_preflights_need_no_key_and_errors_can_be_read(engine):
    lifecycle = EngineLifecycle()
    app = allowing_origins(AccessMiddleware(AccessControl(lifecycle, api_key="k")), [PAGE])
    transport = httpx.ASGITransport(app)
    client = httpx.AsyncClient(transport=transport, base_url="http://localhost", headers={"Origin": PAGE})

    async def post(key="k", **fields):
        return await client.post(
            ROUTE, json={"prompt": "Hi"} | fields, headers={"Authorization": f"Bearer {key}"}
        )

    preflight = await client.options(ROUTE, headers=PREFLIGHT)
    assert preflight.headers["access-control-allow-headers"] == PREFLIGHT["Access-Control-Request-Headers"]
    replies = [preflight, await post()]
    lifecycle.begin(EngineBackend(engine, create_app(engine)))
    replies += [await post("wrong"), await post(n=0), await post(), await post(stream=True)]
    assert [(each.status_code, each.headers[ALLOWED]) for each in replies] == [
        (status, PAGE) for status in (200, 503, 401, 400, 200, 200)
    ]
    assert "Retry-After" in replies[1].headers["access-control-expose-headers"]

    client.headers["Origin"] = f"{PAGE}.test"
    for reply in (await client.options(ROUTE, headers=PREFLIGHT), await post()):
        assert ALLOWED not in reply.headers
