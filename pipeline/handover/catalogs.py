"""A catalog that the decode side lacks. Its items travel, and are checked and built like any others."""

import asyncio
import json

import numpy as np

from ...stages.processors.catalog.catalog import Catalog
from ...stages.processors.catalog.tree import Numbers, Tree
from ...stages.requests.errors import InvalidRequest
from ..catalogs.registry import CatalogRegistry
from ..catalogs.sources import RawItems
from .messages import CatalogWanted, Downlink
from .pieces import receive_whole

MAX_CATALOG_BYTES = 1 << 31
KEPT_CATALOGS = 8


class ReceivedCatalogs:
    def __init__(self, registry: CatalogRegistry) -> None:
        self._registry = registry
        self._kept: dict[str, Catalog] = {}  # By version. The one that was used last comes last.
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
        if catalog := self._kept.pop(version, None):
            self._kept[version] = catalog
        return catalog or self._registry.of_version(version)

    async def _fetch(self, version: str, link: Downlink) -> Catalog:
        await link.send(CatalogWanted())
        data = await receive_whole(link, "the catalog", MAX_CATALOG_BYTES)
        self._building = asyncio.create_task(self._build(version, data), name="headrace catalog")
        self._building.add_done_callback(self._built)
        return await asyncio.shield(self._building)

    def _built(self, task: asyncio.Task[Catalog]) -> None:
        self._building = None
        if not task.cancelled():
            task.exception()  # Marks it as seen. Its request may have left, and the next one tries again.

    async def _build(self, version: str, data: bytearray) -> Catalog:
        catalog = await asyncio.to_thread(lambda: self._registry.builder.build(_unpack(data)))
        if catalog.version != version:
            raise InvalidRequest(f"the catalog that has come is of version {catalog.version}", "catalog")
        self._kept[version] = catalog
        if len(self._kept) > KEPT_CATALOGS:
            del self._kept[next(iter(self._kept))]
        return catalog


def pack(catalog: Catalog) -> bytes:
    """A line of JSON, and then each item's length, all their tokens, and their ids if those are numbers."""
    lengths, tokens = _items(catalog.tree)
    ids = catalog.ids.values
    listed = ids if isinstance(ids, list) else None
    header = json.dumps({"items": len(lengths), "end": catalog.end_token, "ids": listed}).encode()
    return b"".join([header, b"\n", lengths.data, tokens.data, ids if isinstance(ids, memoryview) else b""])


def _items(tree: Tree) -> tuple[Numbers, Numbers]:
    """Walks from all leaves to the root at once."""
    children = np.diff(tree.first_child)
    parents = np.append(0, np.arange(len(children), dtype=np.int32).repeat(children))
    nodes = np.asarray(tree.leaves)
    nodes = np.where(np.asarray(tree.closing)[nodes], parents[nodes], nodes)
    levels = [1]  # The first node of each, below the root.
    while levels[-1] < len(children):
        levels.append(tree.first_child[levels[-1]])
    lengths = np.searchsorted(levels, nodes, "right").astype(np.int32)
    tokens, places = np.empty(lengths.sum(), np.int32), lengths.cumsum()
    while len(nodes):
        places -= 1
        tokens[places] = np.asarray(tree.tokens)[nodes]
        going_on = parents[nodes] > 0
        nodes, places = parents[nodes[going_on]], places[going_on]
    return lengths, tokens


def _unpack(data: bytearray) -> RawItems:
    try:
        return _read(data)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise InvalidRequest(f"the catalog that has come is malformed: {error}", "catalog") from None


def _read(data: bytearray) -> RawItems:
    """`frombuffer` refuses a count that the data does not hold."""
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
    items = (
        tokens.reshape(len(lengths), -1)
        if lengths.min() == lengths.max()
        else [
            tokens[end - length : end].tolist() for length, end in zip(lengths, lengths.cumsum(), strict=True)
        ]
    )
    return RawItems(items=items, ids=ids, end_token_id=header["end"], place=lambda row: f"item {row:,}")
