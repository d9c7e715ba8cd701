"""A decode server's end of the service `headrace.split.v1.Handover`."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from ...pipeline import InvalidRequest, RequestTimeout
from ...pipeline.handover.decode import DecodeSide
from ...pipeline.handover.messages import Answer
from ...pipeline.runtime.mailbox import Aborted
from ..grpc.interceptor import AccessInterceptor, Context
from .codec import SERVICE, decode_offer, encode_answer, encode_fingerprint
from .v1 import handover_pb2 as pb

STATUS_SECONDS = 0.25


class HandoverService:
    name = SERVICE

    def __init__(self, interceptor: AccessInterceptor, timeout: float) -> None:
        self._interceptor = interceptor
        self._lifecycle = interceptor.lifecycle
        self._timeout = timeout

    def methods(self) -> dict[str, "grpc.RpcMethodHandler[Any, Any]"]:
        # They have no deserializers, so that nothing is parsed before the key is checked.
        return {
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, None, pb.Status.SerializeToString),
            "Decode": grpc.stream_stream_rpc_method_handler(
                self._decode, None, pb.DecodeResponse.SerializeToString
            ),
        }

    @property
    def _side(self) -> DecodeSide:
        assert self._lifecycle.backend.decode_side
        return self._lifecycle.backend.decode_side

    async def _watch(self, request: bytes, context: Context) -> None:
        while self._lifecycle.loading:  # This says no more than the probes, which need no key either.
            await self._report(context, pb.Status(closed=self._lifecycle.closed_reason()))
        async with self._interceptor.intercept(context, f"{self.name}/Watch"):
            fingerprint = encode_fingerprint(self._side.fingerprint)
        # The loop is outside that block, or a drain would wait for the watch.
        while stats := self._lifecycle.stats():
            status = pb.Status(
                fingerprint=fingerprint,
                requests=stats.requests_running + stats.requests_waiting,
                closed=self._lifecycle.closed_reason(),
                unhealthy=self._lifecycle.unhealthy_reason(),
            )
            await self._report(context, status)

    async def _report(self, context: Context, status: pb.Status) -> None:
        await context.write(status)
        await asyncio.sleep(STATUS_SECONDS)

    async def _decode(self, requests: AsyncIterator[bytes], context: Context) -> None:
        async with self._interceptor.intercept(context, f"{self.name}/Decode") as request_id:
            link = _Downlink(context, self._timeout)
            await self._side.serve(decode_offer((await link.read("offer")).offer, request_id), link)


class _Downlink:
    def __init__(self, context: Context, timeout: float) -> None:
        self._context = context
        self._timeout = timeout

    async def send(self, answer: Answer) -> None:
        await self._context.write(encode_answer(answer))

    async def receive(self) -> bytes:
        return (await self.read("piece")).piece

    async def read(self, kind: str) -> pb.DecodeRequest:
        try:
            async with asyncio.timeout(self._timeout):
                data = await self._context.read()
        except TimeoutError:
            raise RequestTimeout(f"no {kind} came for {self._timeout:g} s (--peer-timeout)") from None
        if not isinstance(data, bytes):
            raise Aborted(f"the call ended before its next {kind}")
        try:
            message = pb.DecodeRequest.FromString(data)
        except DecodeError as error:
            raise InvalidRequest(f"the message is not a DecodeRequest: {error}") from None
        if message.WhichOneof("message") != kind:
            raise InvalidRequest(f"the call's next message has to be its {kind}")
        return message
