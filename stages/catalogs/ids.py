"""The caller's own ids of a catalog's rows, and the way back from an id to its rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Id = str | int


class Ids:
    """Finds rows by binary search, since a dictionary of millions of ids would take gigabytes."""

    def __init__(self, ids: NDArray[np.int64] | Sequence[Id]) -> None:
        self.values: Sequence[Id] = ids.data if isinstance(ids, np.ndarray) else ids
        self._rows: Sequence[int] = range(len(ids))  # In the order of their keys.
        self._keys: Sequence[int] = self._rows
        self._hashed = not isinstance(ids, np.ndarray | range)
        if not isinstance(ids, range):
            # A generator, unlike `map`, lets other threads run.
            keys = np.fromiter((hash(each) for each in ids), np.int64) if self._hashed else np.asarray(ids)
            order = keys.argsort()
            self._rows, self._keys = order.astype(np.int32).data, keys[order].data

    def __getitem__(self, row: int) -> Id:
        return self.values[row]

    def rows_of(self, wanted: Id) -> list[int]:
        if isinstance(key := hash(wanted) if self._hashed else wanted, str):
            return []
        rows = self._rows[bisect_left(self._keys, key) : bisect_right(self._keys, key)]
        return [row for row in rows if self.values[row] == wanted]
