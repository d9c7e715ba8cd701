"""What stands between the network and the API's app, as a plain ASGI app."""

import logging
import secrets
from collections.abc import Awaitable
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...pipeline import EngineClosed, RequestFailed, RequestTimeout
from ...pipeline.telemetry.events import emit, failure
from ..http.errors import describe
from ..logs.refusals import log_refusal
from ..metrics import CONTENT_TYPE, Metrics
from .headers import request_id_from
from .lifecycle import Lifecycle


def route_of(scope: Scope) -> str:
    """The path within the application."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


class Front:
    """Answers the probes, and lets other requests in by the service's state and their key."""

    app: ASGIApp  # Set before the lifecycle begins to serve.

    def __init__(
        self,
        life: Lifecycle,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        log_content: bool = False,
    ) -> None:
        self.metrics = Metrics(life)
        self.life = life
        self.log_content = log_content
        # A request has one Authorization header, so the admin key has to pass here too.
        self._keys = [key.encode() for key in (api_key, admin_key) if api_key and key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        headers = Headers(scope=scope)
        reply = _Reply(send, request_id_from(headers.get("x-request-id", "")))
        path = route_of(scope)
        if path in ("/health", "/ready", "/metrics") and scope["method"] in ("GET", "HEAD"):
            await (await self._probe(path))(scope, receive, reply)
            return
        state = scope.setdefault("state", {})
        state["request_id"] = reply.request_id
        try:
            self._check(headers)
            with self.life.request():
                await self.app(scope, receive, reply)
        except Exception as error:
            state["error"] = error
            if reply.status is None:
                await _error_response(error)(scope, receive, reply)
        # Taken out, or its traceback would keep the body in a cycle with the scope.
        fault = state.pop("error", None)
        if not state.get("logged"):  # By the front of the replica that answered.
            self._log(f"{scope['method']} {path}", reply, fault)

    async def scrape(self) -> bytes:
        return self.metrics.scrape()

    async def _probe(self, path: str) -> Response:
        if path == "/metrics":
            return Response(await self.scrape(), media_type=CONTENT_TYPE)
        return _verdict(self.life.why_unhealthy() if path == "/health" else self.life.why_unready())

    def _check(self, headers: Headers) -> None:
        if not self.admits(headers.get("authorization", "")):
            message = "this route needs the header 'Authorization: Bearer KEY', with the server's --api-key"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        if reason := self.life.why_closed():
            raise HTTPException(503, reason, {"Retry-After": "1"})

    def admits(self, authorization: str) -> bool:
        scheme, _, given = authorization.partition(" ")
        matches = [secrets.compare_digest(given.strip().encode(), key) for key in self._keys]
        return not self._keys or (scheme.lower() == "bearer" and any(matches))

    def _log(self, route: str, reply: "_Reply", error: Exception | None) -> None:
        if error is None and reply.status and reply.status >= 400:
            error = HTTPException(reply.status, HTTPStatus(reply.status).phrase)
        # The engine logs the end of every request that it has taken.
        if error is None or isinstance(error, RequestFailed | RequestTimeout | EngineClosed):
            return
        status, body = describe(error)
        if status == 500:
            emit(logging.ERROR, "request.failed", request_id=reply.request_id, route=route, **failure(error))
        else:
            self.metrics.rejected[str(status)] += 1
            message, param = body["error"]["message"], body["error"]["param"]
            log_refusal(reply.request_id, status, route, message, param, self.log_content)


class _Reply:
    """A `Send` that adds the request's id. It is no coroutine, as each streamed token passes through it."""

    def __init__(self, send: Send, request_id: str) -> None:
        self.request_id = request_id
        self.status: int | None = None
        self._send = send

    def __call__(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            headers = [*message.get("headers", ()), (b"x-request-id", self.request_id.encode())]
            message = {**message, "headers": headers}
        return self._send(message)


def _verdict(trouble: str | None) -> Response:
    return _error_response(HTTPException(503, trouble)) if trouble else JSONResponse({"status": "ok"})


def _error_response(error: Exception) -> Response:
    status, body = describe(error)
    return JSONResponse(body, status, error.headers if isinstance(error, HTTPException) else None)
