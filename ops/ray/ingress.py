"""The gateway as a deployment, behind Ray Serve's HTTP proxy."""

import asyncio
from contextlib import AsyncExitStack

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ..logs.setup import configure_logging
from ..server.catalogs import catalogs_loaded
from ..server.headers import without_request_id
from .arguments import Arguments
from .fleet import Fleet
from .gateway import Gateway
from .loopback import listen_on_node_address


class Ingress:
    async def __init__(self, arguments: Arguments, replicas: DeploymentHandle[object]) -> None:  # type: ignore[misc]
        self._stack = AsyncExitStack()
        listen_on_node_address()
        configure_logging(arguments.log_level, form="json")
        fleet = Fleet(serve.get_replica_context().app_name)
        self._gateway = Gateway(arguments, fleet)
        self._gateway.replicas = replicas
        await self._stack.enter_async_context(
            catalogs_loaded(self._gateway, arguments.catalog_files(), arguments.watch_catalogs)
        )
        fleet.opened = True
        self._stack.callback(asyncio.create_task(fleet.follow()).cancel)

    async def __call__(self) -> Response:
        return _Through(self._gateway)

    async def __del__(self) -> None:
        await self._stack.aclose()


class _Through(Response):
    """Serve calls a response as an ASGI app, with the request unread."""

    def __init__(self, gateway: Gateway) -> None:
        super().__init__()
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def without_id(message: Message) -> None:
            if message["type"] == "http.response.start":  # The proxy adds the same one.
                message["headers"] = without_request_id(message["headers"])
            await send(message)

        await self._gateway(scope, receive, without_id)
