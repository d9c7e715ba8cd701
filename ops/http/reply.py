"""A generation as an HTTP response: one body, or server-sent events."""

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ...pipeline import HeadraceError
from ..openai.exchange import Exchange
from ..openai.wire import Json, encode
from .body import until_disconnect
from .errors import describe, note

_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
)


class Reply(Response):
    """Runs its request while it is being sent, and aborts it if the client goes away."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self._exchange = exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope.get("state", {}).get("request_id")
        async with until_disconnect(receive), self._exchange.running(request_id):
            if self._exchange.streamed:
                await self._send_events(scope, send)
            else:
                body = encode(await self._exchange.whole())
                await Response(body, media_type="application/json")(scope, receive, send)

    async def _send_events(self, scope: Scope, send: Send) -> None:
        async def emit(chunk: Json) -> None:
            await send(
                {"type": "http.response.body", "body": b"data: %b\n\n" % encode(chunk), "more_body": True}
            )

        async def end(data: bytes) -> None:
            await send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": False})

        await send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_HEADERS)})
        try:
            await self._exchange.stream(emit)
        except Exception as error:
            note(scope, error)
            await end(encode(describe(error)[1]))
            if not isinstance(error, HeadraceError):
                raise  # A bug, whose traceback the host logs.
        else:
            await end(b"[DONE]")
