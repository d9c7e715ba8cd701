"""Keys and values, of all positions or of a sliding window."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...models.cache.groups import AttentionSpec
from ...models.step.limits import BLOCK_TOKENS, blocks_for
from .interface import CacheOps
from .pool import BlockPool


class PagedCache:
    def __init__(self, spec: AttentionSpec, blocks: int, step_tokens: int) -> None:
        self.pool = BlockPool(blocks)
        self.window = spec.window
        self._spec = spec
        self._step_tokens = step_tokens

    def first_seen(self, position: int) -> int:
        """The first block that a query at this position reads."""
        return max(0, position + 1 - self.window) // BLOCK_TOKENS if self.window else 0

    def restorable(self, keys: Sequence[bytes], step: int) -> int:
        best = after_gap = 0
        for count, key in enumerate(keys, 1):
            if key not in self.pool:
                if not self.window:
                    break
                after_gap = count
            elif after_gap <= self.first_seen(count * BLOCK_TOKENS):
                best = count
        return best

    def needed(self, keys: Sequence[bytes]) -> Sequence[bytes]:
        return keys[self.first_seen(len(keys) * BLOCK_TOKENS) :]

    def admits(self, keys: Sequence[bytes], prompt: int, outputs: Sequence[int], running: int) -> bool:
        wanted = self._spec.blocks_needed(prompt, outputs, self._step_tokens)
        if not self.window:
            wanted -= sum(self.pool.holders(block) > 0 for block in self.pool.find(keys))
        # A block is kept for each running request, or its next one would preempt the newcomer.
        return wanted + running <= self.pool.free

    def restore(self, keys: Sequence[bytes], prompt: int, shared: int) -> "PagedTable":
        first = self.first_seen(len(keys) * BLOCK_TOKENS)
        blocks = self.pool.find(keys[first:])
        self.pool.hold(blocks)
        if not self.window:  # Taken now, so that a long prompt is not starved halfway.
            blocks += self.pool.allocate(blocks_for(prompt) - len(blocks))
        return PagedTable(self, _Head((0,) * first, held=False), blocks, len(keys) * BLOCK_TOKENS)


@dataclass(slots=True)
class _Head:
    """The start of some tables: a prompt's full blocks, held once for them all, or zeros behind a window."""

    blocks: tuple[int, ...]
    held: bool
    users: int = 1


class PagedTable:
    __slots__ = ("_blocks", "_group", "_head", "_length")

    def __init__(self, group: PagedCache, head: _Head, blocks: list[int], length: int) -> None:
        self._group = group
        self._head = head
        self._blocks = blocks  # Those after the head.
        self._length = length

    def cut(self, start: int, end: int) -> int:
        return end

    def fits(self, start: int, end: int) -> bool:
        return self._missing(end) + self._shares(start) <= self._group.pool.free

    def extend(self, cache_ops: CacheOps, start: int, end: int) -> tuple[int, ...]:
        pool, blocks, first = self._group.pool, self._blocks, len(self._head.blocks)
        if self._shares(start):
            place = start // BLOCK_TOKENS - first
            source, (blocks[place],) = blocks[place], pool.allocate(1)
            cache_ops.copies.setdefault(pool, []).append((source, blocks[place]))
            pool.release([source])  # Others hold it still, so nothing is freed.
        if missing := self._missing(end):
            blocks += pool.allocate(missing)
        self._length = end
        return (*self._head.blocks, *blocks[: blocks_for(end) - first])

    def blocks(self) -> tuple[int, ...]:
        return *self._head.blocks, *self._blocks

    def trim(self, cache_ops: CacheOps, position: int) -> None:
        pool, blocks, first = self._group.pool, self._blocks, len(self._head.blocks)
        if (passed := self._group.first_seen(position) - first) > 0:
            cache_ops.returned.append((pool, blocks[:passed]))
            self._head, self._blocks = _Head((0,) * (first + passed), held=False), blocks[passed:]

    def publish(self, index: int, key: bytes) -> None:
        if index >= len(self._head.blocks):
            self._group.pool.publish(self._blocks[index - len(self._head.blocks)], key)

    def state(self) -> list[int]:
        first = self._group.first_seen(self._length)
        return [*self._head.blocks, *self._blocks][first : self._length // BLOCK_TOKENS]

    def fork(self) -> "PagedTable":
        if not self._group.window and not self._head.held:
            full = self._length // BLOCK_TOKENS
            self._head, self._blocks = _Head(tuple(self._blocks[:full]), held=True), self._blocks[full:]
        self._head.users += 1
        self._group.pool.hold(self._blocks)
        return PagedTable(self._group, self._head, self._blocks.copy(), self._length)

    def leave(self) -> list[int]:
        self._head.users -= 1
        return (
            [*self._head.blocks, *self._blocks] if self._head.held and not self._head.users else self._blocks
        )

    def _missing(self, end: int) -> int:
        return max(0, blocks_for(end) - len(self._head.blocks) - len(self._blocks))

    def _shares(self, start: int) -> bool:
        """Whether a row from here would write into a partial block that a sibling holds too."""
        index, slot = divmod(start, BLOCK_TOKENS)
        return slot > 0 and self._group.pool.holders(self._blocks[index - len(self._head.blocks)]) > 1
