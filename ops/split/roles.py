"""What each role adds to a server."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from ...pipeline import Engine
from ...pipeline.handover import DecodeSide, Fingerprint, PrefillSide
from ..grpc.door import Door
from ..grpc.server import Service
from ..server.front import Front
from .metrics import HandoverMetrics
from .peer import RemotePeer
from .service import Handover


class DecodeRole:
    def __init__(self, timeout: float) -> None:
        self.services: Sequence[Callable[[Door], Service]] = [self._new_service]
        self._timeout = timeout

    @asynccontextmanager
    async def open_engine(self, model: str, front: Front, **settings: Any) -> AsyncIterator[Engine]:
        async with DecodeSide.open(model, **settings) as side:
            self._service.side = side
            yield side.engine

    def _new_service(self, door: Door) -> Service:
        self._service = Handover(door, self._timeout)
        return self._service


@dataclass(frozen=True)
class PrefillRole:
    addresses: Sequence[str]
    api_key: str | None = field(repr=False)
    timeout: float
    services: Sequence[Callable[[Door], Service]] = ()

    @asynccontextmanager
    async def open_engine(self, model: str, front: Front, **settings: Any) -> AsyncIterator[Engine]:
        """Tries each peer once before the block, so that the first requests find those that are up."""
        peers: list[RemotePeer] = []

        def connect(own: Fingerprint) -> list[RemotePeer]:
            peers.extend(RemotePeer(address, own, self.api_key, self.timeout) for address in self.addresses)
            return peers

        async with PrefillSide.open(model, connect, **settings) as side:
            front.metrics.add(HandoverMetrics(side, peers))
            watches = [asyncio.create_task(peer.watch(), name=f"headrace peer {peer.name}") for peer in peers]
            try:
                for peer in peers:
                    await peer.tried.wait()
                yield side.engine
            finally:
                for watch in watches:
                    watch.cancel()
                await asyncio.wait(watches)
