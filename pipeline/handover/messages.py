"""What the two sides of a hand-over say to each other, and the links that carry it.

    prefill side                     decode side
    Offer, the spans' vectors  ─►
                               ◄─    CatalogWanted, if it lacks the request's
    the catalog                ─►
                               ◄─    BlocksWanted, once it has reserved their room
    those blocks               ─►
                               ◄─    Progress, until every sequence has ended

Vectors, catalogs and blocks go as pieces of bytes.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ...models.errors import HeadraceError
from ...stages.requests.config import GenerationConfig
from ..results import Update
from .fingerprint import Fingerprint

# A piece is copied several times on its way, and at this size it stays in the processor's cache.
PIECE_BYTES = 1 << 19


class PeerError(HeadraceError):
    """A decode peer refused a request, broke the protocol or was lost. The request goes on elsewhere."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Offer:
    """A request in its admitted form, and what its caller has been given so far."""

    sender: Fingerprint
    request_id: str
    prompt: Sequence[int]
    spans: Sequence[tuple[int, int]]  # The start and the length of each.
    chat: bool
    config: GenerationConfig
    catalog_version: str | None  # Of a named catalog. An inline one is in the config.
    outputs: Mapping[int, tuple[int, ...]]
    ended: frozenset[int]


@dataclass(frozen=True, slots=True)
class CatalogWanted:
    pass


@dataclass(frozen=True, slots=True)
class BlocksWanted:
    missing: Sequence[Sequence[int]]  # For each cache group, ascending places among the parcel's blocks.


@dataclass(frozen=True, slots=True)
class Progress:
    """All that whole steps have added since the last, so a request can go on from the end of any."""

    updates: Sequence[Update]
    hidden_state: NDArray[np.float32] | None = None


Answer = CatalogWanted | BlocksWanted | Progress


class Uplink(Protocol):
    """The prefill side's end, for one request. Whatever goes wrong is a `PeerError`."""

    async def send(self, piece: bytes) -> None: ...

    async def receive(self) -> Answer: ...


class Downlink(Protocol):
    """The decode side's end."""

    async def send(self, answer: Answer) -> None: ...

    async def receive(self) -> bytes: ...


class Peer(Protocol):
    """An engine that decodes."""

    @property
    def name(self) -> str: ...

    @property
    def load(self) -> int | None:
        """Its requests, from the moment that each is offered. None while it takes none."""

    def offer(self, offer: Offer) -> AbstractAsyncContextManager[Uplink]:
        """Leaving the block aborts the request there."""
