"""Sends a catalog to a decode side that lacks it. Its items are checked and built like any others."""

import asyncio
import json

import numpy as np

from ...stages.processors.catalog.catalog import Catalog
from ...stages.processors.catalog.tree import Int32Array, Tree
from ...stages.requests.errors import InvalidRequest
from ..catalogs.registry import CatalogRegistry
from ..catalogs.sources.raw import Entry, RawItems
from .messages import CatalogWanted, Downlink, receive_whole

MAX_CATALOG_BYTES = 1 << 31
KEPT_CATALOGS = 8


class ReceivedCatalogs:
    def __init__(self, registry: CatalogRegistry) -> None:
        self._registry = registry
        self._cache: dict[str, Catalog] = {}  # By version, in LRU order.
        self._fetching = asyncio.Lock()  # After a swap all requests want the same, and one fetches it.
        # It outlives the request that began it, or callers that give up sooner would never get the catalog.
        self._building: asyncio.Task[Catalog] | None = None

    async def get(self, version: str, link: Downlink) -> Catalog:
        if catalog := self._find(version):
            return catalog
        async with self._fetching:
            if self._building:
                await asyncio.wait([self._building])
            return self._find(version) or await self._fetch(version, link)

    def _find(self, version: str) -> Catalog | None:
        if catalog := self._cache.pop(version, None):
            self._cache[version] = catalog
        return catalog or self._registry.of_version(version)

    async def _fetch(self, version: str, link: Downlink) -> Catalog:
        await link.send(CatalogWanted())
        data = await receive_whole(link, "the catalog", MAX_CATALOG_BYTES)
        self._building = asyncio.create_task(self._build(version, data), name="headrace catalog")
        self._building.add_done_callback(self._on_built)
        return await asyncio.shield(self._building)

    def _on_built(self, task: asyncio.Task[Catalog]) -> None:
        self._building = None
        if not task.cancelled():
            task.exception()  # Marks it as seen. Its request may have left, and the next one tries again.

    async def _build(self, version: str, data: bytearray) -> Catalog:
        catalog = await asyncio.to_thread(lambda: self._registry.builder.build(_unpack(data)))
        if catalog.version != version:
            raise InvalidRequest(f"the catalog that has come is of version {catalog.version}", "catalog")
        self._cache[version] = catalog
        if len(self._cache) > KEPT_CATALOGS:
            del self._cache[next(iter(self._cache))]
        return catalog


def pack(catalog: Catalog) -> bytes:
    """Writes a line of JSON, then each item's length, all their tokens, and their ids if they are numbers."""
    lengths, tokens = _item_tokens(catalog.tree)
    ids = catalog.ids.values
    listed = ids if isinstance(ids, list) else None
    header = json.dumps({"items": len(lengths), "end": catalog.end_token, "ids": listed}).encode()
    return b"".join([header, b"\n", lengths.data, tokens.data, ids if isinstance(ids, memoryview) else b""])


def _item_tokens(tree: Tree) -> tuple[Int32Array, Int32Array]:
    """Returns each item's length and all their tokens, by walking from all leaves to the root at once."""
    children = np.diff(tree.first_child)
    parents = np.append(0, np.arange(len(children), dtype=np.int32).repeat(children))
    nodes = np.asarray(tree.leaves)
    nodes = np.where(np.asarray(tree.closing)[nodes], parents[nodes], nodes)
    levels = [1]  # The first node of each level below the root.
    while levels[-1] < len(children):
        levels.append(tree.first_child[levels[-1]])
    lengths = np.searchsorted(levels, nodes, "right").astype(np.int32)
    tokens, indices = np.empty(lengths.sum(), np.int32), lengths.cumsum()
    while len(nodes):
        indices -= 1
        tokens[indices] = np.asarray(tree.tokens)[nodes]
        continuing = parents[nodes] > 0
        nodes, indices = parents[nodes[continuing]], indices[continuing]
    return lengths, tokens


def _unpack(data: bytearray) -> RawItems:
    try:
        return _read(data)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise InvalidRequest(f"the catalog that has come is malformed: {error}", "catalog") from None


def _read(data: bytearray) -> RawItems:
    """Reverses `pack`. It relies on `frombuffer` to refuse a count that the data does not hold."""
    start = data.index(b"\n") + 1
    header = json.loads(data[:start])
    lengths = np.frombuffer(data, np.int32, header["items"], start)
    if lengths.min() < 1:
        raise ValueError("an item has no tokens")
    tokens = np.frombuffer(data, np.int32, lengths.sum(), start + lengths.nbytes)
    numbers = np.frombuffer(data, np.int64, offset=start + lengths.nbytes + tokens.nbytes)
    ids = numbers if len(numbers) else header["ids"]
    if ids is not None and len(ids) != len(lengths):
        raise ValueError(f"it has {len(ids):,} ids for {len(lengths):,} items")
    if ids is not None and ids is not numbers and not all(type(each) in (str, int) for each in ids):
        raise ValueError("an id is neither a string nor an integer")
    if type(header["end"]) not in (int, type(None)):
        raise ValueError("its end token is no integer")
    items: list[Entry] | Int32Array
    if lengths.min() == lengths.max():
        items = tokens.reshape(len(lengths), -1)
    else:
        ends = lengths.cumsum()
        items = [tokens[start:end].tolist() for start, end in zip(ends - lengths, ends, strict=True)]
    return RawItems(items=items, ids=ids, end_token_id=header["end"], place=lambda row: f"item {row:,}")
