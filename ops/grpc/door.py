"""What every call passes, whatever its service: the key, the lifecycle, the log and the status codes."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from ...pipeline import Engine, EngineClosed, HeadraceError, InvalidRequest, Overloaded
from ...pipeline.telemetry.events import emit, failure
from ..logs.refusals import log_refusal
from ..server.front import Front
from ..server.headers import request_id_from
from .errors import Unauthenticated, encode_error

Context = grpc.aio.ServicerContext[Any, Any]


class _NotServing(EngineClosed):
    """Unlike a request that the engine fails as it closes, this one has not been logged."""


# Logs and metrics count refusals by HTTP's numbers, whatever the transport.
_REFUSALS = {InvalidRequest: 400, Unauthenticated: 401, Overloaded: 429, _NotServing: 503}


class Door:
    """Shares its keys, lifecycle and metrics with HTTP's `Front`."""

    def __init__(self, front: Front) -> None:
        self.life = front.life
        self._front = front

    @property
    def engine(self) -> Engine:
        """There is one inside a `call`."""
        return self.life.engine

    @asynccontextmanager
    async def call(self, context: Context, route: str) -> AsyncIterator[str]:
        """Stands around a method's whole body, and gives the request's id. Errors become the status."""
        metadata = {
            key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)
        }
        request_id = request_id_from(metadata.get("x-request-id", ""))
        try:
            self._check(metadata.get("authorization", ""))
        except HeadraceError as refusal:
            self._fail(context, route, request_id, refusal)
            await context.abort(context.code(), context.details())
        try:
            with self.life.request():
                yield request_id
        except Exception as error:
            # No `abort` here: the call would keep that exception, and through it the request, in a cycle.
            if not context.done():  # Or a write has found the client gone.
                self._fail(context, route, request_id, error)

    def _check(self, authorization: str) -> None:
        if not self._front.admits(authorization):
            raise Unauthenticated(
                "this call needs the metadata 'authorization: Bearer KEY', with the server's --api-key"
            )
        if reason := self.life.why_closed():
            raise _NotServing(reason)

    def _fail(self, context: Context, route: str, request_id: str, error: Exception) -> None:
        self._log(route, request_id, error)
        status = encode_error(error)
        context.set_code(status.code)
        context.set_details(status.details)
        context.set_trailing_metadata((*status.trailing_metadata, ("x-request-id", request_id)))

    def _log(self, route: str, request_id: str, error: Exception) -> None:
        """The engine logs the end of every request that it has taken."""
        if not isinstance(error, HeadraceError):
            emit(logging.ERROR, "request.failed", request_id=request_id, route=route, **failure(error))
        elif status := next((status for kind, status in _REFUSALS.items() if isinstance(error, kind)), None):
            self._front.metrics.rejected[str(status)] += 1
            field = error.field if isinstance(error, InvalidRequest) else None
            log_refusal(request_id, status, route, str(error), field, self._front.log_content)
