"""Catalogs that are read from files, and read again when those change."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..pipeline import CatalogInfo, InvalidRequest

POLL_SECONDS = 0.5

Stamp = tuple[int, ...] | None  # None for a file that is not there.
Report = Callable[[CatalogInfo | InvalidRequest], None]


class Engines(Protocol):
    """One engine, or the gateway to several."""

    async def set_catalog(self, name: str, items: Path) -> CatalogInfo: ...


@dataclass(slots=True)
class CatalogFile:
    """Polled by its path, which sees a rename or a swapped link as it sees a write, on any file system."""

    name: str
    path: Path
    _read: Stamp = None  # When it was last read, whether or not it was refused.
    _seen: Stamp = None  # At the last poll.

    async def load(self, engine: Engines) -> CatalogInfo:
        # Stamped first, so that a change during the read counts as a new one.
        self._read = self._seen = await asyncio.to_thread(self._stamp)
        try:
            return await engine.set_catalog(self.name, self.path)
        except InvalidRequest as error:
            raise InvalidRequest(f"catalog {self.name!r} is refused: {error}", error.field) from None

    async def poll(self, engine: Engines, report: Report) -> None:
        """Reads a file that has changed and has since stood still, so not one that is being written."""
        before, self._seen = self._seen, await asyncio.to_thread(self._stamp)
        if self._seen == before != self._read:
            try:
                report(await self.load(engine))
            except InvalidRequest as error:
                report(error)

    def _stamp(self) -> Stamp:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def named_files(pairs: Iterable[str]) -> list[CatalogFile]:
    """Each is `NAME=FILE`. Raises `ValueError`."""
    files: dict[str, CatalogFile] = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not (name and path):
            raise ValueError(f"{pair!r} is not NAME=FILE")
        if name in files:
            raise ValueError(f"the name {name!r} is given twice")
        files[name] = CatalogFile(name, Path(path).expanduser())
    return list(files.values())


async def watch(engine: Engines, files: Iterable[CatalogFile], report: Report) -> None:
    """Runs until it is cancelled."""
    while True:
        await asyncio.sleep(POLL_SECONDS)
        for file in files:
            await file.poll(engine, report)
