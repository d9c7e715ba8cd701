"""`/v1/completions`."""

import time
import uuid
from typing import Any

from fastapi import HTTPException, Response
from fastapi.responses import JSONResponse
from pydantic import StrictBool
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from ...pipeline import Engine, HeadraceError, InvalidRequest, Result, Sequence, Stream, Update
from ...stages.validated import Validated
from .body import until_disconnect
from .errors import describe
from .options import engine_options
from .vectors import hidden_states_field

DEFAULT_MAX_TOKENS = 16


class Fields(Validated):
    """Those that are not the engine's options."""

    model: str | None = None
    prompt: Any = ""
    stream: StrictBool = False
    use_beam_search: StrictBool | None = None
    return_token_ids: StrictBool = False
    user: str | None = None  # Cannot change the result.

    @classmethod
    def refusal(cls, message: str, field: str | None) -> Exception:
        return InvalidRequest(message, field)


class Completion(Response):
    """Runs its request while it is being sent, and aborts it if the client goes away."""

    def __init__(self, engine: Engine, body: dict[str, Any]) -> None:
        super().__init__()
        given = {name: value for name, value in body.items() if value is not None}
        self._fields = Fields(**{name: given.pop(name) for name in Fields.model_fields if name in given})
        if self._fields.model not in (None, engine.info.model):
            raise HTTPException(404, f"this server's model is {engine.info.model!r}")
        self._options = engine_options(given, self._fields.use_beam_search, engine.info)
        if given.keys().isdisjoint({"catalog", "combo_token_size"}):  # The default would cut items short.
            self._options.setdefault("max_new_tokens", DEFAULT_MAX_TOKENS)
        self._engine = engine
        self._id = f"cmpl-{uuid.uuid4().hex}"
        self._created = int(time.time())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        prompt = self._fields.prompt
        async with (
            self._engine.stream(prompt, request_id=self._id, wait=False, **self._options) as stream,
            until_disconnect(receive),
        ):
            if self._fields.stream:
                await self._send_events(stream, send)
            else:
                await JSONResponse(self._whole(stream, await stream.result()))(scope, receive, send)

    async def _send_events(self, stream: Stream, send: Send) -> None:
        async def event(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": more})

        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for update in stream:
                await event(to_json(self._reply(stream, [self._choice(update)])))
            if self._options.get("return_hidden_states"):
                await event(to_json(self._reply(stream, []) | hidden_states_field(await stream.result())))
        except HeadraceError as error:
            await event(to_json(describe(error)[1]), more=False)
        else:
            await event(b"[DONE]", more=False)

    def _whole(self, stream: Stream, result: Result) -> dict[str, Any]:
        choices = [self._choice(each) | {"cum_logprob": each.cum_logprob} for each in result.sequences]
        usage = {
            "prompt_tokens": result.usage.prompt_tokens,
            "completion_tokens": result.usage.output_tokens,
            "total_tokens": result.usage.prompt_tokens + result.usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": result.usage.cached_tokens},
        }
        return self._reply(stream, choices) | {"usage": usage} | hidden_states_field(result)

    def _reply(self, stream: Stream, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": self._id,
            "object": "text_completion",
            "created": self._created,
            "model": self._engine.info.model,
            "weights_version": stream.weights_version,
            "catalog_version": stream.catalog_version,
            "choices": choices,
        }

    def _choice(self, output: Sequence | Update) -> dict[str, Any]:
        choice = {
            "index": output.index,
            "text": output.text,
            "logprobs": None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            "score": output.score,
            "items": [{"ids": item.ids, "token_ids": item.token_ids} for item in output.items],
        }
        return choice | {"token_ids": output.token_ids} if self._fields.return_token_ids else choice
