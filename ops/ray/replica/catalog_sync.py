"""Keeps one replica's catalogs equal to the catalog log's."""

import asyncio
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....pipeline import CatalogInfo, Engine, InvalidRequest
from ...server.wire import decode
from ..retry import call_with_retries
from .catalog_log import CatalogChange


class CatalogSync:
    """Only a change that an engine has accepted enters the log, so a later replica can make them all."""

    def __init__(self, engine: Engine, log: Any) -> None:
        self.revision = 0  # Catching up has made every change up to this one.
        self.lock = asyncio.Lock()
        self._engine = engine
        self._log = log
        self._applied: dict[str, CatalogChange] = {}

    async def load(self, change: CatalogChange) -> CatalogInfo:
        """Makes a file's change here first. Raises `InvalidRequest` if the engine refuses it."""
        async with self.lock:
            info = await self._set(change)
            await self.publish(change)
        return info

    async def publish(self, change: CatalogChange) -> None:
        """Records a change that was made here. `lock` has to be held from before the change."""
        # If the log dies now, its successor is told, or this replica alone would have the change for good.
        revision = await call_with_retries(lambda: self._log.record.remote(change))
        self._applied[change.name] = replace(change, revision=revision)

    async def catch_up(self) -> int:
        async with self.lock:
            revisions = {name: change.revision for name, change in self._applied.items()}
            missing, lost = await self._log.compare.remote(revisions)
            if lost:
                await self._log.restore.remote([self._applied[name] for name in lost])
            for change in missing:
                if change.content is not None:
                    await self._set(change)
                elif any(info.name == change.name for info in self._engine.catalogs()):
                    self._engine.remove_catalog(change.name)
                self._applied[change.name] = change
            self.revision = max((change.revision for change in self._applied.values()), default=0)
            return self.revision

    async def _set(self, change: CatalogChange) -> CatalogInfo:
        assert change.content is not None
        if change.file is None:
            fields = await asyncio.to_thread(decode, change.content)
            return await self._engine.set_catalog(change.name, fields["items"], fields.get("ids"))
        with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
            copy = Path(folder, Path(change.file).name)
            await asyncio.to_thread(copy.write_bytes, change.content)
            try:
                return await self._engine.set_catalog(change.name, copy)
            except InvalidRequest as error:
                raise InvalidRequest(str(error).replace(str(copy), change.file), error.field) from None
