"""What a request's bans leave of a catalog."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from .tree import Numbers, Tree


class UnbannedItems:
    """In sorted arrays, since a request may ban tens of thousands of items while admission waits."""

    def __init__(self, tree: Tree, banned_leaves: Numbers) -> None:
        levels = [np.unique(banned_leaves)]
        while len(levels[-1]):
            levels.append(tree.parents(levels[-1][levels[-1] > 0]))
        nodes, banned = np.unique(np.concatenate(levels), return_counts=True)
        self._tree = tree
        self._nodes, self._banned = nodes.data, banned.data
        self._full: Sequence[int] = nodes[banned == np.asarray(tree.sizes)[nodes]].data

    def left(self, node: int) -> int:
        place = bisect_left(self._nodes, node)
        touched = place < len(self._nodes) and self._nodes[place] == node
        return self._tree.sizes[node] - (self._banned[place] if touched else 0)

    def full(self, node: int) -> Sequence[int]:
        if not self._full:
            return ()
        first, end = self._tree.first_child[node : node + 2]
        return self._full[bisect_left(self._full, first) : bisect_left(self._full, end)]
