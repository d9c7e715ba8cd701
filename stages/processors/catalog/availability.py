"""Counts the items that are banned or taken, so that a prefix is masked once its last item is gone."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Generic, Protocol

import numpy as np

from .tree import Int32Array, Tree
from .trie import ItemTrie, Node


class Availability(Protocol[Node]):
    """Tells which of a trie's items may still be generated."""

    def left(self, node: Node, /) -> int:
        """How many items are left at or below this node."""

    def exhausted(self, node: Node, /) -> Sequence[Node]:
        """Returns the node's children below which no item is left."""


class UnbannedItems:
    """Tells what bans leave of a catalog. Its sorted arrays are quick to build for tens of thousands."""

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


class TakenItems(Generic[Node]):
    """Subtracts items from a shared `Availability`, and stores only the nodes that it has counted."""

    __slots__ = ("_base", "_exhausted", "_taken", "_trie")

    def __init__(self, trie: ItemTrie[Node], base: Availability[Node] | None = None) -> None:
        self._trie = trie
        self._base = base
        self._taken: dict[Node, int] = {}
        self._exhausted: dict[Node, list[Node]] = {}

    def left(self, node: Node) -> int:
        before = self._base.left(node) if self._base else self._trie.size(node)
        return before - self._taken.get(node, 0)

    def exhausted(self, node: Node) -> Sequence[Node]:
        added = self._exhausted.get(node, ())
        inherited = self._base.exhausted(node) if self._base else ()
        return [*inherited, *added] if added else inherited

    def enter(self, parent: Node, child: Node) -> None:
        """Counts one of the items below `child` as taken, whichever it turns out to be."""
        if parent == self._trie.root:
            self._taken[parent] = self._taken.get(parent, 0) + 1
        self._taken[child] = self._taken.get(child, 0) + 1
        if not self.left(child):
            self._exhausted.setdefault(parent, []).append(child)

    def take(self, path: Sequence[Node]) -> None:
        for parent, child in pairwise(path):
            self.enter(parent, child)

    def with_item(self, path: Sequence[Node]) -> "TakenItems[Node]":
        """Returns a copy that has also taken the item at the end of `path`."""
        copied = TakenItems(self._trie, self._base)
        copied._taken = self._taken.copy()
        changing = {node: self._exhausted[node].copy() for node in path if node in self._exhausted}
        copied._exhausted = self._exhausted | changing  # The other lists are shared.
        copied.take(path)
        return copied
