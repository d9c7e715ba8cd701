"""The catalog files of a service."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from ...pipeline import CatalogInfo, EngineClosed, InvalidRequest
from ...pipeline.telemetry.events import emit
from ..catalog_files import CatalogFile, Engines, watch


@asynccontextmanager
async def catalogs_loaded(
    engine: Engines, files: Sequence[CatalogFile], watched: bool
) -> AsyncIterator[None]:
    for file in files:
        _log(await file.load(engine))
    watcher = asyncio.create_task(watch(engine, files if watched else [], _log))
    try:
        yield
    finally:
        watcher.cancel()
        with suppress(asyncio.CancelledError, EngineClosed):
            await watcher


def _log(outcome: CatalogInfo | InvalidRequest) -> None:
    if isinstance(outcome, InvalidRequest):
        emit(logging.ERROR, "catalog.refused", error=str(outcome))
    else:
        emit(
            logging.INFO, "catalog.loaded", catalog=outcome.name, items=outcome.items, version=outcome.version
        )
