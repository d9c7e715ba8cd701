"""All the groups as one cache, and a sequence's tables in them as one."""

from collections.abc import Sequence

from ...models.cache.groups import AttentionSpec, CacheGroup
from ...models.step.limits import BLOCK_TOKENS
from .interface import BlockTable, CacheOps, GroupCache
from .paged import PagedCache
from .pool import BlockPool, PendingFrees
from .recurrent import RecurrentCache


class CacheManager:
    def __init__(self, groups: Sequence[CacheGroup], step_tokens: int) -> None:
        self._groups: list[GroupCache] = [
            PagedCache(group.spec, group.blocks, step_tokens)
            if isinstance(group.spec, AttentionSpec)
            else RecurrentCache(group.blocks)
            for group in groups
        ]
        self.pools = [group.pool for group in self._groups]

    def forget(self) -> None:
        """Empties the prefix cache."""
        for pool in self.pools:
            pool.forget()

    def reserve(
        self, keys: Sequence[bytes], prompt: int, outputs: Sequence[int], running: int
    ) -> PendingFrees:
        """Holds a block, cached or blank, for each key that `start` needs. Nothing, if it has no room."""
        if not all(group.admits(keys, prompt, outputs, running) for group in self._groups):
            return []
        held: PendingFrees = []
        for group in self._groups:
            found = [group.pool.find([key]) for key in group.needed(keys)]
            group.pool.hold(block for blocks in found for block in blocks)  # Or a blank one may evict them.
            held.append((group.pool, [(blocks or group.pool.allocate(1))[0] for blocks in found]))
        return held

    def start(
        self, keys: Sequence[bytes], prompt: int, outputs: Sequence[int], running: int, step: int
    ) -> "tuple[BlockTables, int] | None":
        """A prompt's tables and the positions that they restore, if its sequences have room."""
        shared = BLOCK_TOKENS * max(group.restorable(keys, step) for group in self._groups)
        # The last boundary that every group can restore.
        while (count := min(group.restorable(keys, step) for group in self._groups)) < len(keys):
            keys = keys[:count]
        if not all(group.admits(keys, prompt, outputs, running) for group in self._groups):
            return None
        return BlockTables(
            {group.pool: group.restore(keys, prompt, shared) for group in self._groups}
        ), count * BLOCK_TOKENS


class BlockTables:
    """Each method is that of `BlockTable`, for every group. A sequence that is not running has none."""

    __slots__ = ("_tables",)

    def __init__(self, tables: dict[BlockPool, BlockTable] | None = None) -> None:
        self._tables = tables or {}

    def cut(self, start: int, end: int) -> int:
        return min(table.cut(start, end) for table in self._tables.values())

    def extend(self, cache_ops: CacheOps, start: int, end: int) -> tuple[tuple[int, ...], ...] | None:
        """None, and no change, if a pool has run out."""
        for table in self._tables.values():
            if not table.fits(start, end):
                return None
        return tuple([table.extend(cache_ops, start, end) for table in self._tables.values()])

    def blocks(self) -> list[tuple[int, ...]]:
        return [table.blocks() for table in self._tables.values()]

    def trim(self, cache_ops: CacheOps, position: int) -> None:
        for table in self._tables.values():
            table.trim(cache_ops, position)

    def publish(self, index: int, key: bytes) -> None:
        for table in self._tables.values():
            table.publish(index, key)

    def hold(self) -> PendingFrees:
        """Holds each table's `state` once more, for somebody else."""
        held = [(pool, table.state()) for pool, table in self._tables.items()]
        for pool, blocks in held:
            pool.hold(blocks)
        return held

    def fork(self) -> "BlockTables":
        return BlockTables({pool: table.fork() for pool, table in self._tables.items()})

    def leave(self) -> PendingFrees:
        tables, self._tables = self._tables, {}
        return [(pool, blocks) for pool, table in tables.items() if (blocks := table.leave())]
