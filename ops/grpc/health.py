"""The standard service `grpc.health.v1.Health`. Like HTTP's probes, it needs no key."""

import asyncio
from collections.abc import Iterable
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import (
    HealthCheckRequest,
    HealthCheckResponse,
    HealthListRequest,
    HealthListResponse,
)

from ..server.lifecycle import Lifecycle
from .interceptor import Context

_POLL_SECONDS = 0.2


class HealthService:
    """The server and each of its services answer as `/ready` does, and `liveness` as `/health`."""

    def __init__(self, lifecycle: Lifecycle[Any], services: Iterable[str]) -> None:
        self._checks = dict.fromkeys(("", *services), lifecycle.unready_reason)
        self._checks["liveness"] = lifecycle.unhealthy_reason

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        if request.service not in self._checks:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the services are {list(self._checks)}")
        return self._status(request.service)

    async def List(self, request: HealthListRequest, context: Context) -> HealthListResponse:
        return HealthListResponse(statuses={service: self._status(service) for service in self._checks})

    async def Watch(self, request: HealthCheckRequest, context: Context) -> None:
        sent = None
        while True:
            status = self._status(request.service)
            if status != sent:
                await context.write(status)
                sent = status
            await asyncio.sleep(_POLL_SECONDS)

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in self._checks:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="NOT_SERVING" if self._checks[service]() else "SERVING")
