"""Keeps the latest change to each catalog, for the replicas that have not made it yet."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from ..loopback import listen_on_node_address


@dataclass(frozen=True, slots=True, kw_only=True)
class CatalogChange:
    name: str
    content: bytes | None  # This is a PUT's body or a file's bytes. None removes the catalog.
    file: str | None = None  # The suffix of this path gives the file's format.
    revision: int = 0  # The log gives a later change a higher one.


class CatalogLog:
    def __init__(self) -> None:
        listen_on_node_address()
        self._latest: dict[str, CatalogChange] = {}
        self._revision = 0

    async def record(self, change: CatalogChange) -> int:
        # Revisions come from the clock, so that this log's successor goes on where it left off.
        self._revision = max(self._revision + 1, time.time_ns())
        self._latest[change.name] = replace(change, revision=self._revision)
        return self._revision

    async def compare(self, revisions: Mapping[str, int]) -> tuple[list[CatalogChange], list[str]]:
        """Returns the changes that a replica with these revisions lacks, and the names where it is ahead."""
        missing = [each for each in self._latest.values() if each.revision > revisions.get(each.name, 0)]
        return missing, [name for name, revision in revisions.items() if revision > self._revision_of(name)]

    async def restore(self, changes: Iterable[CatalogChange]) -> None:
        """Takes back from a replica what was lost with an earlier log."""
        for change in changes:
            if change.revision > self._revision_of(change.name):
                self._latest[change.name] = change
                self._revision = max(self._revision, change.revision)

    def _revision_of(self, name: str) -> int:
        return self._latest[name].revision if name in self._latest else 0
