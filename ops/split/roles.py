"""Opens the engine of a prefill server, or that of a decode server."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, cast

from ...pipeline import Engine
from ...pipeline.handover.decode import DecodeSide
from ...pipeline.handover.fingerprint import Fingerprint
from ...pipeline.handover.prefill import PrefillSide
from ..server.metrics import Metrics
from .metrics import HandoverMetrics
from .peer import RemotePeer


@asynccontextmanager
async def open_decode(
    model: str, metrics: Metrics, **settings: Any
) -> AsyncIterator[tuple[Engine, DecodeSide]]:
    async with DecodeSide.open(model, **settings) as side:
        yield side.engine, side


@asynccontextmanager
async def open_prefill(
    addresses: Sequence[str], key: str | None, seconds: float, model: str, metrics: Metrics, **settings: Any
) -> AsyncIterator[tuple[Engine, None]]:
    """Tries each peer once before the block, so that the first requests find those that are up."""

    def connect(own: Fingerprint) -> list[RemotePeer]:
        return [RemotePeer(address, own, key, timeout=seconds) for address in addresses]

    async with PrefillSide.open(model, connect, **settings) as side:
        metrics.add(HandoverMetrics(side))
        peers = cast(list[RemotePeer], side.peers)
        watches = [asyncio.create_task(peer.watch(), name=f"headrace peer {peer.name}") for peer in peers]
        try:
            for peer in peers:
                await peer.tried.wait()
            yield side.engine, None
        finally:
            for watch in watches:
                watch.cancel()
            await asyncio.wait(watches)
