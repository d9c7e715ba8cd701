"""The one door to the replicas: keys, probes and metrics, and each request's way through Ray's router."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnavailableError, TaskCancelledError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from ...pipeline import CatalogInfo, InvalidRequest
from ...pipeline.catalogs.sources.read import checked_file
from ..http.body import read_body, until_disconnect
from ..http.errors import describe
from ..openai.wire import encode
from ..server.front import Front
from ..server.headers import without_request_id
from .affinity import session_id
from .arguments import Arguments
from .call import Call
from .fleet import Fleet
from .ledger import Change
from .metrics import merged
from .retry import until_answered

_GENERATING = ("/v1/completions", "/v1/chat/completions")
_SCRAPE_SECONDS = 5
_RETRY = {"Retry-After": "1"}


class Gateway(Front):
    def __init__(self, arguments: Arguments, life: Fleet) -> None:
        super().__init__(
            life, api_key=arguments.api_key, admin_key=arguments.admin_key, log_content=arguments.log_content
        )
        self.app = self._relay
        self.replicas: Any = None  # Their `DeploymentHandle`, once they are deployed.
        self._by_prefix = arguments.prefix_cache
        self._revision = 0
        self._under_way: set[asyncio.Timeout] = set()

    async def scrape(self) -> bytes:
        pages = await self._broadcast("metrics", _SCRAPE_SECONDS) if self.replicas else []
        return await asyncio.to_thread(merged, {"gateway": self.metrics.scrape()} | dict(pages))

    async def set_catalog(self, name: str, items: Path) -> CatalogInfo:
        """The file's bytes travel, so every replica gets the same ones, and none needs the path."""
        change = Change(name=name, content=await asyncio.to_thread(_read, items), file=str(items))
        outcome: CatalogInfo | str = await until_answered(lambda: self.replicas.load_catalog.remote(change))
        if isinstance(outcome, str):
            raise InvalidRequest(outcome)
        await self._spread()
        return outcome

    def close(self) -> None:
        """Fails the requests that are under way."""
        for deadline in self._under_way:
            deadline.reschedule(0)

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        call = Call.of(scope, bytes(await read_body(request)), self._revision)
        session = request.headers.get("x-session-id", "")
        if not session and self._by_prefix and call.route in _GENERATING:
            session = session_id(call.body)
        reply = _Relayed(scope, send)
        try:
            async with until_disconnect(receive), self._answer(call, session) as answer:
                async for messages in answer:
                    if call.changed_catalog is not None and messages[0]["status"] == 200:
                        await self._spread()
                    for message in messages:
                        await reply(message)
        except BackPressureError:
            raise HTTPException(429, "every replica is busy, and their queue is full", _RETRY) from None
        except TimeoutError:
            await reply.fail("the server is shutting down")
        except (ActorDiedError, ActorUnavailableError, DeploymentUnavailableError, TaskCancelledError):
            await reply.fail("the replica that had this request has stopped. Send it again.")

    @asynccontextmanager
    async def _answer(self, call: Call, session: str) -> AsyncIterator[AsyncIterator[list[Message]]]:
        """Leaving the block aborts the request."""
        answer = self.replicas.options(stream=True, session_id=session).answer.remote(call)
        async with asyncio.timeout(None) as deadline:
            self._under_way.add(deadline)
            try:
                yield answer
            except BaseException:
                answer.cancel()
                raise
            finally:
                self._under_way.remove(deadline)

    async def _spread(self) -> None:
        """Waits until the running replicas have made the ledger's changes."""
        self._revision = max([self._revision, *await self._broadcast("catch_up")])

    async def _broadcast(self, method: str, seconds: float | None = None) -> list[Any]:
        """The results of the replicas that give one."""
        try:
            response = self.replicas.broadcast(method)
            results = await response.results_async(timeout_s=seconds, return_exceptions=True)
        except (DeploymentUnavailableError, TimeoutError):
            return []
        return [each for each in results if not isinstance(each, BaseException)]


class _Relayed:
    """A `Send` for a replica's reply, which may break off."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self._state = scope["state"]
        self._send = send
        self._begun = self._ended = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._begun = self._state["logged"] = True
            message["headers"] = without_request_id(message["headers"])
        else:
            self._ended = not message.get("more_body")
        await self._send(message)

    async def fail(self, reason: str) -> None:
        if self._ended:
            return
        self._state["logged"] = False
        error = HTTPException(503, reason, _RETRY)
        if self._begun:  # Then it is a stream of events, since other replies come in one piece.
            await self._send(
                {"type": "http.response.body", "body": b"data: %b\n\n" % encode(describe(error)[1])}
            )
        raise error


def _read(file: Path) -> bytes:
    with checked_file(str(file)) as path:
        return path.read_bytes()
