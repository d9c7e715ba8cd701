"""The seam between the scheduler and a kind of cache group."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from .pool import BlockPool, PendingFrees


@dataclass(slots=True)
class CacheOps:
    """What a step does to the cache, apart from writing to it."""

    step: int
    copies: dict[BlockPool, list[tuple[int, int]]] = field(default_factory=dict)  # Sources and targets.
    returned: PendingFrees = field(default_factory=list)  # To be released when the step has settled.


class BlockTable(Protocol):
    """One sequence's blocks in one group."""

    def cut(self, start: int, end: int) -> int:
        """Where a chunk of the prompt has to end, if the prefix cache is to keep it."""

    def fits(self, start: int, end: int) -> bool:
        """Whether the pool has what `extend` would take."""

    def extend(self, cache_ops: CacheOps, start: int, end: int) -> tuple[int, ...]:
        """The table of a row that computes these positions."""

    def blocks(self) -> tuple[int, ...]:
        """As they are now."""

    def trim(self, cache_ops: CacheOps, position: int) -> None:
        """Gives up what no row from this position on reads."""

    def publish(self, index: int, key: bytes) -> None:
        """Offers the state up to the end of this block of positions to the prefix cache."""

    def state(self) -> list[int]:
        """At the end of a block of positions: the blocks that a row from here reads, in order."""

    def fork(self) -> "BlockTable": ...

    def leave(self) -> list[int]:
        """The blocks to release. The table is not used again."""


class GroupCache(Protocol):
    pool: BlockPool

    def restorable(self, keys: Sequence[bytes], step: int) -> int:
        """After how many of these blocks of positions, at most, a row of this step can go on."""

    def needed(self, keys: Sequence[bytes]) -> Sequence[bytes]:
        """The last of these keys, whose blocks restore the position after them."""

    def admits(self, keys: Sequence[bytes], prompt: int, outputs: Sequence[int], running: int) -> bool:
        """Whether a request that restores `keys` has room, beside so many running ones."""

    def restore(self, keys: Sequence[bytes], prompt: int, shared: int) -> BlockTable:
        """`shared` positions are known to start an earlier prompt too, although some group lacks them."""
