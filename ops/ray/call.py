"""An HTTP request on its way from the gateway to a replica."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from starlette.types import ASGIApp, Message, Scope

from ..server.front import route_of

_CARRIED = ("type", "http_version", "method", "scheme", "path", "root_path", "query_string")
_CATALOGS = "/v1/catalogs"


@dataclass(frozen=True, slots=True)
class Call:
    scope: dict[str, Any]
    body: bytes
    revision: int  # Of the last catalog change that the gateway has confirmed to anyone.

    @classmethod
    def of(cls, scope: Scope, body: bytes, revision: int) -> "Call":
        headers = [(b"x-request-id", scope["state"]["request_id"].encode()), *scope["headers"]]
        return cls(
            {name: scope[name] for name in _CARRIED if name in scope} | {"headers": headers}, body, revision
        )

    @property
    def route(self) -> str:
        return route_of(self.scope)

    @property
    def changed_catalog(self) -> str | None:
        """The name of the catalog that it puts or deletes."""
        changes = self.scope["method"] in ("PUT", "DELETE") and self.route.startswith(f"{_CATALOGS}/")
        return self.route.removeprefix(f"{_CATALOGS}/") if changes else None

    async def reply(self, app: ASGIApp) -> AsyncGenerator[list[Message], None]:
        """What the app sends, in as few lists as need no waiting. Closing this aborts the request."""
        unread = [{"type": "http.request", "body": self.body}]
        sent: list[Message] = []
        news = asyncio.Event()

        async def receive() -> Message:
            # A client's leaving comes as a cancellation.
            return unread.pop() if unread else await asyncio.Future()

        async def send(message: Message) -> None:
            sent.append(message)
            news.set()

        task = asyncio.ensure_future(app(dict(self.scope), receive, send))
        task.add_done_callback(lambda _: news.set())
        try:
            while sent or not task.done():
                await news.wait()
                news.clear()
                if sent:
                    ready, sent = sent, []
                    yield ready
            task.result()
        finally:
            task.cancel()
