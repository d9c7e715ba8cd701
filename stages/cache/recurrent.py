"""Recurrent state: one block for a sequence, and snapshots of it for the prefix cache.

Nothing is ever copied. A row that must leave its block as it is, for a sibling or as a snapshot, writes to
a new one.
"""

from collections.abc import Sequence

from ...models.step.limits import BLOCK_TOKENS
from .interface import CacheOps, Hashes
from .pool import BlockPool

SNAPSHOT_TOKENS = 128  # A row that ends at a multiple of this leaves a snapshot.


class RecurrentCache:
    def __init__(self, blocks: int) -> None:
        self.pool = BlockPool(blocks)
        self.written_at = [-1] * blocks  # It has the step that last wrote each block.

    def longest_hit(self, hashes: Hashes, step: int) -> int:
        # Unlike keys and values, a state is not ready for the other rows of the step that writes it.
        for count in range(len(hashes), 0, -1):
            if any(self.written_at[block] < step for block in self.pool.find(hashes[count - 1 : count])):
                return count
        return 0

    def hashes_to_restore(self, hashes: Hashes) -> Hashes:
        return hashes[-1:]

    def can_admit(self, hashes: Hashes, prompt_len: int, output_lens: Sequence[int], running: int) -> bool:
        return len(output_lens) < self.pool.free

    def restore(self, hashes: Hashes, prompt_len: int, shared: int) -> "RecurrentTable":
        blocks = self.pool.find(hashes[-1:])
        self.pool.hold(blocks)
        return RecurrentTable(self, blocks, len(hashes) * BLOCK_TOKENS, shared)


class RecurrentTable:
    __slots__ = ("_blocks", "_group", "_length", "_shared")

    def __init__(self, group: RecurrentCache, blocks: list[int], length: int, shared: int = 0) -> None:
        self._group = group
        self._blocks = blocks  # This is empty until there is a state, and one block from then on.
        self._length = length
        self._shared = shared

    def chunk_end(self, start: int, end: int) -> int:
        # Where two prompts have parted a third is likely to, so that place comes before the chunk's end.
        for limit in (min(self._shared, end), end):
            boundary = limit - limit % SNAPSHOT_TOKENS
            if boundary > start:
                return boundary
        return end

    def fits(self, start: int, end: int) -> bool:
        return self._can_overwrite() or self._group.pool.free > 0

    def extend(self, cache_ops: CacheOps, start: int, end: int) -> tuple[int, ...]:
        sources = self._blocks
        if not self._can_overwrite():
            self._blocks = self._group.pool.allocate(1)
            if sources:
                cache_ops.frees.append((self._group.pool, sources))
        (target,) = self._blocks
        self._length = end
        self._group.written_at[target] = cache_ops.step
        return (sources[0] if sources else target), target  # The row reads the first and writes the second.

    def blocks(self) -> tuple[int, ...]:
        return tuple(self._blocks)

    def trim(self, cache_ops: CacheOps, position: int) -> None:
        """A recurrent state has no earlier blocks to free."""

    def publish(self, index: int, block_hash: bytes) -> None:
        if self._length == (index + 1) * BLOCK_TOKENS and not self._length % SNAPSHOT_TOKENS:
            self._group.pool.publish(self._blocks[0], block_hash)

    def resume_blocks(self) -> list[int]:
        return self._blocks.copy()

    def fork(self) -> "RecurrentTable":
        self._group.pool.hold(self._blocks)
        return RecurrentTable(self._group, self._blocks, self._length)

    def detach(self) -> list[int]:
        return self._blocks

    def _can_overwrite(self) -> bool:
        pool = self._group.pool
        return any(pool.ref_count(block) == 1 and not pool.is_published(block) for block in self._blocks)
