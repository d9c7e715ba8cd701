"""One group's blocks: reference counts, and the prefix cache over the same blocks."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile


class BlockPool:
    """A block that nobody holds keeps its key, and can be found by it, until its memory is needed."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._blank = list(reversed(range(total)))  # A stack, so that touched memory is used first.
        self._idle: OrderedDict[int, None] = OrderedDict()  # Keyed and unheld, the oldest first.
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def allocate(self, count: int) -> list[int]:
        blocks = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self.hold(blocks)
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._idle.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: a table's end is then evicted before its start, without which it is of no use.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def is_published(self, block: int) -> bool:
        return block in self._key_of

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def withdraw(self, blocks: Iterable[int]) -> None:
        """Takes held blocks out of the prefix cache."""
        for block in filter(self.is_published, blocks):
            del self._block_of[self._key_of.pop(block)]

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the leading keys that are cached."""
        return [self._block_of[key] for key in takewhile(self._block_of.__contains__, keys)]

    def forget(self) -> None:
        """Empties the prefix cache."""
        self._blank += self._idle
        self._idle.clear()
        self._block_of.clear()
        self._key_of.clear()

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        return block


PendingFrees = list[tuple[BlockPool, list[int]]]  # Blocks on their way back to their pools.


def release(returned: PendingFrees) -> None:
    for pool, blocks in returned:
        pool.release(blocks)
