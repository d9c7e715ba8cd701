"""All the groups as one cache, and a sequence's tables in them as one."""

from collections.abc import Sequence

from ....models.groups import Group, Paged
from ....models.limits import BLOCK_TOKENS
from .interface import GroupCache, Moves, Table
from .paged import PagedCache
from .pool import BlockPool, Returned
from .recurrent import RecurrentCache


class Cache:
    def __init__(self, groups: Sequence[Group], step_tokens: int) -> None:
        self._groups: list[GroupCache] = [
            PagedCache(group.kind, group.blocks, step_tokens)
            if isinstance(group.kind, Paged)
            else RecurrentCache(group.blocks)
            for group in groups
        ]
        self.pools = [group.pool for group in self._groups]

    def forget(self) -> None:
        """Empties the prefix cache."""
        for pool in self.pools:
            pool.forget()

    def reserve(self, keys: Sequence[bytes], prompt: int, outputs: Sequence[int], running: int) -> Returned:
        """Holds a block, cached or blank, for each key that `start` needs. Nothing, if it has no room."""
        if not all(group.admits(keys, prompt, outputs, running) for group in self._groups):
            return []
        held: Returned = []
        for group in self._groups:
            found = [group.pool.find([key]) for key in group.needed(keys)]
            group.pool.hold(block for blocks in found for block in blocks)  # Or a blank one may evict them.
            held.append((group.pool, [(blocks or group.pool.allocate(1))[0] for blocks in found]))
        return held

    def start(
        self, keys: Sequence[bytes], prompt: int, outputs: Sequence[int], running: int, step: int
    ) -> "tuple[Tables, int] | None":
        """A prompt's tables and the positions that they restore, if its sequences have room."""
        shared = BLOCK_TOKENS * max(group.restorable(keys, step) for group in self._groups)
        # The last boundary that every group can restore.
        while (count := min(group.restorable(keys, step) for group in self._groups)) < len(keys):
            keys = keys[:count]
        if not all(group.admits(keys, prompt, outputs, running) for group in self._groups):
            return None
        return Tables(
            {group.pool: group.restore(keys, prompt, shared) for group in self._groups}
        ), count * BLOCK_TOKENS


class Tables:
    """Each method is that of `Table`, for every group. A sequence that is not running has none."""

    __slots__ = ("_tables",)

    def __init__(self, tables: dict[BlockPool, Table] | None = None) -> None:
        self._tables = tables or {}

    def cut(self, start: int, end: int) -> int:
        return min(table.cut(start, end) for table in self._tables.values())

    def extend(self, moves: Moves, start: int, end: int) -> tuple[tuple[int, ...], ...] | None:
        """None, and no change, if a pool has run out."""
        for table in self._tables.values():
            if not table.fits(start, end):
                return None
        return tuple([table.extend(moves, start, end) for table in self._tables.values()])

    def blocks(self) -> list[tuple[int, ...]]:
        return [table.blocks() for table in self._tables.values()]

    def trim(self, moves: Moves, position: int) -> None:
        for table in self._tables.values():
            table.trim(moves, position)

    def publish(self, index: int, key: bytes) -> None:
        for table in self._tables.values():
            table.publish(index, key)

    def hold(self) -> Returned:
        """Holds each table's `state` once more, for somebody else."""
        held = [(pool, table.state()) for pool, table in self._tables.items()]
        for pool, blocks in held:
            pool.hold(blocks)
        return held

    def fork(self) -> "Tables":
        return Tables({pool: table.fork() for pool, table in self._tables.items()})

    def leave(self) -> Returned:
        tables, self._tables = self._tables, {}
        return [(pool, blocks) for pool, table in tables.items() if (blocks := table.leave())]
