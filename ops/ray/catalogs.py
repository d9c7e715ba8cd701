"""One replica's catalogs, kept equal to the ledger's."""

import asyncio
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...pipeline import CatalogInfo, Engine, InvalidRequest
from ..openai.wire import decode
from .ledger import Change
from .retry import until_answered


class Catalogs:
    """Only a change that an engine has accepted enters the ledger, so a later replica can make them all."""

    def __init__(self, engine: Engine, ledger: Any) -> None:
        self.revision = 0  # Of the latest change that catching up has come to.
        self.changing = asyncio.Lock()
        self._engine = engine
        self._ledger = ledger
        self._made: dict[str, Change] = {}

    async def load(self, change: Change) -> CatalogInfo:
        """Makes a file's change here first. Raises `InvalidRequest` if the engine refuses it."""
        async with self.changing:
            info = await self._set(change)
            await self.publish(change)
        return info

    async def publish(self, change: Change) -> None:
        """For a change that was made here while `changing` was held, as it still has to be."""
        # If the ledger dies now, its successor is told. Or this replica alone would have the change for good.
        revision = await until_answered(lambda: self._ledger.record.remote(change))
        self._made[change.name] = replace(change, revision=revision)

    async def catch_up(self) -> int:
        async with self.changing:
            revisions = {name: change.revision for name, change in self._made.items()}
            news, lost = await self._ledger.compare.remote(revisions)
            if lost:
                await self._ledger.restore.remote([self._made[name] for name in lost])
            for change in news:
                if change.content is not None:
                    await self._set(change)
                elif any(info.name == change.name for info in self._engine.catalogs()):
                    self._engine.remove_catalog(change.name)
                self._made[change.name] = change
            self.revision = max((change.revision for change in self._made.values()), default=0)
            return self.revision

    async def _set(self, change: Change) -> CatalogInfo:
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
