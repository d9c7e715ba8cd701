"""Cache groups: layers that keep the same kind of state share a pool of blocks and a table for each row."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..step.limits import BLOCK_TOKENS, blocks_for

if TYPE_CHECKING:
    from ..layers import AttentionHeads


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """Keys and values. A row's table has a block for every 16 positions; those behind its window are 0."""

    heads: AttentionHeads
    window: int | None = None

    def blocks_needed(self, prompt: int, outputs: Iterable[int], step_tokens: int) -> int:
        """The blocks with which sequences of one prompt can reach these output lengths."""
        # Sequences share the prompt's full blocks, and each has its own from there on.
        shared, rest = divmod(prompt, BLOCK_TOKENS)
        own = [blocks_for(rest + count) for count in outputs]
        if self.window is None:
            return shared + sum(own)
        seen = blocks_for(self.window) + 1
        # Once past the prompt they need none of it, and a step's chunk comes on top.
        windowed = max(seen, sum(min(seen, count) for count in own) + (seen if len(own) > 1 else 0))
        return min(shared + sum(own), windowed + blocks_for(step_tokens) + len(own))


@dataclass(frozen=True, slots=True)
class RecurrentSpec:
    """A block is one sequence's whole state.

    A row's table is the block to read and the block to write, which may be one. At position 0 it reads none.
    """

    floats: int  # Of one layer.

    def blocks_needed(self, prompt: int, outputs: Iterable[int], step_tokens: int) -> int:
        return len(list(outputs)) + 1


CacheSpec = AttentionSpec | RecurrentSpec


@dataclass(frozen=True, slots=True)
class CacheGroup:
    spec: CacheSpec
    blocks: int
