"""The standard service `grpc.health.v1.Health`. Like HTTP's probes, it needs no key."""

import asyncio
from collections.abc import Iterable

import grpc
from grpc_health.v1.health_pb2 import (
    HealthCheckRequest,
    HealthCheckResponse,
    HealthListRequest,
    HealthListResponse,
)
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

from ..server.lifecycle import Lifecycle
from .door import Context

_POLL_SECONDS = 0.2


class Health:
    """The server and each of its services answer as `/ready` does, and `liveness` as `/health`."""

    def __init__(self, life: Lifecycle, services: Iterable[str]) -> None:
        self._troubles = dict.fromkeys(("", *services), life.why_unready) | {"liveness": life.why_unhealthy}

    def add_to(self, server: grpc.aio.Server) -> None:
        add_HealthServicer_to_server(self, server)

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        if request.service not in self._troubles:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the services are {list(self._troubles)}")
        return self._verdict(request.service)

    async def List(self, request: HealthListRequest, context: Context) -> HealthListResponse:
        return HealthListResponse(statuses={service: self._verdict(service) for service in self._troubles})

    async def Watch(self, request: HealthCheckRequest, context: Context) -> None:
        sent = None
        while True:
            if (verdict := self._verdict(request.service)) != sent:
                await context.write(sent := verdict)
            await asyncio.sleep(_POLL_SECONDS)

    def _verdict(self, service: str) -> HealthCheckResponse:
        if not (trouble := self._troubles.get(service)):
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="NOT_SERVING" if trouble() else "SERVING")
