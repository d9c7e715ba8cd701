"""A decode server as its prefill server sees it: watched all the time, and called for each request."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from google.protobuf.message import DecodeError

from ...pipeline import InvalidRequest
from ...pipeline.handover import Answer, Fingerprint, Offer, PeerError, Uplink
from ...pipeline.telemetry.events import emit
from ..grpc.errors import with_remedy
from ..grpc.pings import ping_options
from ..server.headers import request_id_from
from .v1 import handover_pb2 as pb
from .wire import SERVICE, decode_answer, decode_fingerprint, encode_offer

_RETRY_SECONDS = 1
_OPTIONS = {
    "grpc.max_receive_message_length": 1 << 30,  # A search's results come as one message.
    "grpc.max_reconnect_backoff_ms": 1000 * _RETRY_SECONDS,
    "grpc.dns_min_time_between_resolutions_ms": 1000 * _RETRY_SECONDS,
    "grpc.enable_http_proxy": 0,  # A proxy in the environment is for the hub, and not for the cache.
}
# With these a peer has answered, but will not do until somebody changes it.
_REFUSALS = {
    grpc.StatusCode.UNAUTHENTICATED: "the peers differ in their --api-key",
    grpc.StatusCode.UNIMPLEMENTED: f"it lacks {SERVICE}: another protocol version, or no --role decode",
}

_Call = grpc.aio.StreamStreamCall[pb.DecodeRequest, bytes]


class _Refused(PeerError):
    pass


class RemotePeer:
    def __init__(self, address: str, own: Fingerprint, api_key: str | None, timeout: float) -> None:
        self.name = address
        self.tried = asyncio.Event()  # It has answered once, or failed to.
        self._own = own
        self._timeout = timeout
        self._metadata = [("authorization", f"Bearer {api_key}")] if api_key else []
        # Without pings, each new watch would go down a lost peer's connection, and none to its successor.
        options = _OPTIONS | ping_options(every=timeout, patience=timeout)
        self._channel = grpc.aio.insecure_channel(address, list(options.items()))
        self._watch: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = self._channel.unary_stream(
            f"/{SERVICE}/Watch"
        )
        self._decode: grpc.aio.StreamStreamMultiCallable[pb.DecodeRequest, bytes] = (
            self._channel.stream_stream(f"/{SERVICE}/Decode", pb.DecodeRequest.SerializeToString)
        )
        self._calls: set[asyncio.Timeout] = set()  # One around each request that it has. Expiring ends that.
        self._others: int | None = None  # Its requests from elsewhere. None while it takes no more.
        self._state: tuple[str, str | None] | None = None  # The last event, and its error.

    @property
    def load(self) -> int | None:
        return None if self._others is None else self._others + len(self._calls)

    async def watch(self) -> None:
        """Runs until it is cancelled."""
        try:
            while True:
                try:
                    await self._follow()
                except _Refused as error:
                    self._lose(logging.ERROR, "peer.refused", error)
                except PeerError as error:
                    self._lose(logging.WARNING, "peer.lost", error)
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._others = None
            await self._channel.close()

    @asynccontextmanager
    async def offer(self, offer: Offer) -> AsyncIterator[Uplink]:
        try:
            message = pb.DecodeRequest(offer=encode_offer(offer))
        except InvalidRequest as error:
            raise PeerError(f"the request cannot be sent: {error}") from None
        call = self._decode(metadata=[*self._metadata, ("x-request-id", request_id_from(offer.request_id))])
        link = _Uplink(call, self._timeout)
        try:
            async with asyncio.timeout(None) as scope:
                self._calls.add(scope)
                await link.write(message)
                yield link
        except TimeoutError:
            raise PeerError(self._state and self._state[1]) from None
        finally:
            self._calls.discard(scope)
            call.cancel()

    async def _follow(self) -> None:
        call = self._watch(b"", metadata=self._metadata)
        try:
            while True:
                async with asyncio.timeout(self._timeout):
                    data = await call.read()
                if not isinstance(data, bytes):
                    raise PeerError("it has stopped")
                self._note(pb.Status.FromString(data))
        except TimeoutError:
            raise PeerError(f"it has been silent for {self._timeout:g} s (--peer-timeout)") from None
        except DecodeError as error:
            raise _Refused(f"its status is malformed: {error}") from None
        except grpc.aio.AioRpcError as error:
            if error.code() in _REFUSALS:
                raise _Refused(_REFUSALS[error.code()]) from None
            raise PeerError(_describe(error.code(), error.details())) from None
        finally:
            call.cancel()

    def _note(self, status: pb.Status) -> None:
        theirs = decode_fingerprint(status.fingerprint)
        if status.unhealthy:
            raise PeerError(status.unhealthy)
        if status.closed:
            self._others = None
            self._enter(logging.INFO, "peer.closed", status.closed)
        elif mismatch := self._own.mismatch(theirs):
            raise _Refused(mismatch)
        else:
            self._others = max(0, status.requests - len(self._calls))
            if self._enter(logging.INFO, "peer.connected") and (difference := self._own.difference(theirs)):
                warning = f"{difference}, so answers may differ in the last bits from one server's"
                emit(logging.WARNING, "peer.differs", peer=self.name, error=warning)

    def _lose(self, level: int, event: str, error: PeerError) -> None:
        self._others = None
        self._enter(level, event, str(error))
        while self._calls:
            self._calls.pop().reschedule(0)

    def _enter(self, level: int, event: str, error: str | None = None) -> bool:
        """Logs a change of state. A peer that stays lost is none, whatever the next attempt's error."""
        self.tried.set()
        before, self._state = self._state, (event, error)
        if changed := before != self._state and not (before and before[0] == event == "peer.lost"):
            emit(level, event, peer=self.name, **{"error": error} if error else {})
        return changed


class _Uplink:
    """A read has no limit, since a search says nothing until it ends. The watch finds a peer that stalls."""

    def __init__(self, call: _Call, timeout: float) -> None:
        self._call = call
        self._timeout = timeout

    async def send(self, piece: bytes) -> None:
        await self.write(pb.DecodeRequest(piece=piece))

    async def write(self, message: pb.DecodeRequest) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await self._call.write(message)
        except TimeoutError:
            raise PeerError(f"it has read nothing for {self._timeout:g} s (--peer-timeout)") from None
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            raise await self._ending() from None

    async def receive(self) -> Answer:
        try:
            if isinstance(data := await self._call.read(), bytes):
                return decode_answer(pb.DecodeResponse.FromString(data))
        except (DecodeError, ValueError) as error:
            raise PeerError(f"its answer is malformed: {error}") from None
        except grpc.aio.AioRpcError:
            pass
        raise await self._ending()

    async def _ending(self) -> PeerError:
        return PeerError(_describe(await self._call.code(), await self._call.details()))


def _describe(code: grpc.StatusCode, details: str | None) -> str:
    return f"{code.name}: {with_remedy(details or 'the call has ended')}"
