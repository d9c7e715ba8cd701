"""Cache groups: layers that keep the same kind of state share a pool of blocks and a table for each row."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..shapes import AttentionHeads
from ..step.limits import BLOCK_TOKENS, blocks_for


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """A block has the keys and values of 16 positions. A table has 0 for the blocks behind the window."""

    heads: AttentionHeads
    window: int | None = None

    def blocks_needed(self, prompt: int, outputs: Iterable[int], step_tokens: int) -> int:
        """How many blocks the sequences of one prompt need to reach these output lengths."""
        # Sequences share the prompt's full blocks, and each has its own from there on.
        shared, rest = divmod(prompt, BLOCK_TOKENS)
        own = [blocks_for(rest + count) for count in outputs]
        if self.window is None:
            return shared + sum(own)
        per_window = blocks_for(self.window) + 1
        shared_window = per_window if len(own) > 1 else 0
        # Once past the prompt they need none of it, and a step's chunk comes on top.
        windowed = max(per_window, sum(min(per_window, count) for count in own) + shared_window)
        return min(shared + sum(own), windowed + blocks_for(step_tokens) + len(own))


@dataclass(frozen=True, slots=True)
class RecurrentSpec:
    """A block is one sequence's whole state.

    A row's table is the block to read and the block to write, which may be one. At position 0 it reads none.
    """

    floats: int  # This is the size of one layer's state.

    def blocks_needed(self, prompt: int, outputs: Iterable[int], step_tokens: int) -> int:
        return len(list(outputs)) + 1


CacheSpec = AttentionSpec | RecurrentSpec


@dataclass(frozen=True, slots=True)
class CacheGroup:
    spec: CacheSpec
    blocks: int
