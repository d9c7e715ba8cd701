"""The latest change to each catalog, for the replicas that have not made it yet."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from .loopback import listen_on_node_address


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    name: str
    content: bytes | None  # The body of a PUT or the bytes of a file. None removes the catalog.
    file: str | None = None  # Its path, whose suffix gives the format.
    revision: int = 0  # From the ledger. A later change has a higher one.


class Changes:
    def __init__(self) -> None:
        self._latest: dict[str, Change] = {}
        self._revision = 0

    async def record(self, change: Change) -> int:
        # From the clock, so that a ledger's successor goes on where it left off.
        self._revision = max(self._revision + 1, time.time_ns())
        self._latest[change.name] = replace(change, revision=self._revision)
        return self._revision

    async def compare(self, revisions: Mapping[str, int]) -> tuple[list[Change], list[str]]:
        """The changes that a replica with these revisions lacks, and the names in which it is ahead."""
        news = [each for each in self._latest.values() if each.revision > revisions.get(each.name, 0)]
        return news, [name for name, revision in revisions.items() if revision > self._revision_of(name)]

    async def restore(self, changes: Iterable[Change]) -> None:
        """Takes back from a replica what was lost with an earlier ledger."""
        for change in changes:
            if change.revision > self._revision_of(change.name):
                self._latest[change.name] = change
                self._revision = max(self._revision, change.revision)

    def _revision_of(self, name: str) -> int:
        return self._latest[name].revision if name in self._latest else 0


class Ledger(Changes):
    """The deployment."""

    def __init__(self) -> None:
        super().__init__()
        listen_on_node_address()
