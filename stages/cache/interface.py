"""The seam between the scheduler and a kind of cache group."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from .pool import BlockPool, PendingFrees

Hashes = Sequence[bytes]  # These are the prefix cache's hashes of a prompt's leading full blocks.


@dataclass(slots=True)
class CacheOps:
    """Collects the block copies and frees that go with one step."""

    step: int
    copies: dict[BlockPool, list[tuple[int, int]]] = field(default_factory=dict)  # Each is (source, target).
    frees: PendingFrees = field(default_factory=list)  # They are released when the step has settled.


class BlockTable(Protocol):
    """A table holds one sequence's blocks in one group."""

    def chunk_end(self, start: int, end: int) -> int:
        """Returns where this chunk of the prompt has to end for the prefix cache to keep it."""

    def fits(self, start: int, end: int) -> bool:
        """Whether the pool has what `extend` would take."""

    def extend(self, cache_ops: CacheOps, start: int, end: int) -> tuple[int, ...]:
        """Allocates for a row that computes these positions, and returns that row's block table."""

    def blocks(self) -> tuple[int, ...]: ...

    def trim(self, cache_ops: CacheOps, position: int) -> None:
        """Frees, once the step has settled, the blocks that no row from this position on reads."""

    def publish(self, index: int, block_hash: bytes) -> None:
        """Offers the state up to the end of this block of positions to the prefix cache."""

    def resume_blocks(self) -> list[int]:
        """Returns the blocks that the next row reads, in order. The table has to end at a block boundary."""

    def fork(self) -> "BlockTable": ...

    def detach(self) -> list[int]:
        """Returns the blocks that the caller has to release. The table is not used again."""


class GroupCache(Protocol):
    pool: BlockPool

    def longest_hit(self, hashes: Hashes, step: int) -> int:
        """How many of these blocks a row of this step can skip, thanks to the prefix cache."""

    def hashes_to_restore(self, hashes: Hashes) -> Hashes:
        """Returns the trailing hashes whose blocks are enough to go on after all of `hashes`."""

    def can_admit(self, hashes: Hashes, prompt_len: int, output_lens: Sequence[int], running: int) -> bool:
        """Whether a request with outputs of these lengths fits beside `running` other requests."""

    def restore(self, hashes: Hashes, prompt_len: int, shared: int) -> BlockTable:
        """Builds a table on the hit. `shared` is the longest hit of any one group, in tokens."""
