"""What a request's bans leave of a catalog."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from .tree import Int32Array, Tree


class UnbannedItems:
    """An `Availability` in sorted arrays, which are quick to build for tens of thousands of bans."""

    def __init__(self, tree: Tree, banned_leaves: Int32Array) -> None:
        levels = [np.unique(banned_leaves)]
        while len(levels[-1]):
            levels.append(tree.parents(levels[-1][levels[-1] > 0]))
        nodes, banned = np.unique(np.concatenate(levels), return_counts=True)
        self._tree = tree
        self._nodes, self._banned = nodes.data, banned.data
        self._exhausted: Sequence[int] = nodes[banned == np.asarray(tree.sizes)[nodes]].data

    def left(self, node: int) -> int:
        index = bisect_left(self._nodes, node)
        has_bans = index < len(self._nodes) and self._nodes[index] == node
        return self._tree.sizes[node] - (self._banned[index] if has_bans else 0)

    def exhausted(self, node: int) -> Sequence[int]:
        if not self._exhausted:
            return ()
        first, end = self._tree.first_child[node : node + 2]
        return self._exhausted[bisect_left(self._exhausted, first) : bisect_left(self._exhausted, end)]
