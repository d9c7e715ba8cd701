"""A generation as an HTTP response: one body, or server-sent events."""

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from ...pipeline import HeadraceError
from ..openai.generation import GenerationHandler
from ..server.wire import encode
from .body import until_disconnect
from .errors import encode_error, note_error

_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without it, nginx holds the events back.
)


def event_message(data: bytes, *, last: bool = False) -> Message:
    return {"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": not last}


class GenerationResponse(Response):
    """Runs its request while it is being sent, and aborts it if the client goes away."""

    def __init__(self, handler: GenerationHandler) -> None:
        super().__init__()
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope.get("state", {}).get("request_id")
        async with until_disconnect(receive), self._handler.running(request_id):
            if self._handler.streamed:
                await self._send_events(scope, send)
            else:
                body = encode(await self._handler.reply())
                await Response(body, media_type="application/json")(scope, receive, send)

    async def _send_events(self, scope: Scope, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_HEADERS)})
        try:
            await self._handler.stream(lambda chunk: send(event_message(encode(chunk))))
        except Exception as error:
            note_error(scope, error)
            await send(event_message(encode_error(error), last=True))
            if not isinstance(error, HeadraceError):
                raise  # It is a bug, whose traceback the host logs.
        else:
            await send(event_message(b"[DONE]", last=True))
