"""One engine with the plain server's routes, as a deployment."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, suppress

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import Message, Receive, Scope, Send

from ...pipeline import CatalogInfo, Engine, EngineClosed, InvalidRequest
from ...pipeline.telemetry.events import emit
from ..collector import resume_collector
from ..http.app import create_app
from ..logs.setup import configure_logging
from ..server.front import Front
from ..server.lifecycle import Lifecycle
from ..server.process import loading_log
from .arguments import Arguments
from .call import Call
from .catalogs import Catalogs
from .ledger import Change
from .loopback import listen_on_node_address
from .shares import own_settings

_CATCH_UP_SECONDS = 1


class Replica:
    async def __init__(self, arguments: Arguments, ledger: DeploymentHandle[object]) -> None:  # type: ignore[misc]
        self._stack = AsyncExitStack()
        listen_on_node_address()
        context = serve.get_replica_context()
        self._id = context.replica_id.unique_id
        configure_logging(arguments.log_level, form="json", replica=self._id)
        settings = await asyncio.to_thread(own_settings, arguments, context.world_size)
        engine = await self._stack.enter_async_context(
            Engine.open(arguments.model, progress=loading_log(), **settings)
        )
        self._catalogs = Catalogs(engine, ledger)
        await self._catalogs.catch_up()
        self._life = Lifecycle(stuck_seconds=arguments.stuck_seconds)
        self._life.begin(engine)
        self._front = Front(self._life, log_content=arguments.log_content)  # The gateway checks the API key.
        self._front.app = create_app(
            engine, served_model_names=arguments.served_model_name, admin_key=arguments.admin_key
        )
        self._stack.callback(asyncio.create_task(self._keep_up()).cancel)
        resume_collector()
        emit(logging.INFO, "replica.ready", pid=os.getpid())

    async def answer(self, call: Call) -> AsyncIterator[list[Message]]:
        if call.revision > self._catalogs.revision:  # It was starting when the change went round.
            await self._catalogs.catch_up()
        if (name := call.changed_catalog) is not None:
            # Shielded, or a client that left could leave the change on this replica alone.
            yield await asyncio.shield(self._change(name, call))
            return
        async with aclosing(call.reply(self._app)) as reply:
            async for messages in reply:
                yield messages

    async def load_catalog(self, change: Change) -> CatalogInfo | str:
        """A refusal is given as its message, since Ray would log an exception as a fault."""
        try:
            return await asyncio.shield(self._catalogs.load(change))
        except InvalidRequest as error:
            return str(error)

    async def catch_up(self) -> int:
        return await self._catalogs.catch_up()

    async def metrics(self) -> tuple[str, bytes]:
        return self._id, self._front.metrics.scrape()

    async def check_health(self) -> None:
        if trouble := self._life.why_unhealthy():
            raise EngineClosed(trouble)

    async def __del__(self) -> None:
        await self._stack.aclose()

    async def _app(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def signed(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"].append((b"x-replica-id", self._id.encode()))
            await send(message)

        await self._front(scope, receive, signed)

    async def _change(self, name: str, call: Call) -> list[Message]:
        async with self._catalogs.changing:
            reply = [message async for messages in call.reply(self._app) for message in messages]
            if reply[0]["status"] == 200:
                content = call.body if call.scope["method"] == "PUT" else None
                await self._catalogs.publish(Change(name=name, content=content))
        return reply

    async def _keep_up(self) -> None:
        """Finds the changes that no gateway brought here, and refills a ledger that was replaced."""
        while True:
            await asyncio.sleep(_CATCH_UP_SECONDS)
            with suppress(RayError, RayServeException, EngineClosed):
                await self._catalogs.catch_up()
