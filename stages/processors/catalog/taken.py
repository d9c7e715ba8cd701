"""Counts the items that are no longer to be had, so that a prefix is masked when its last one goes."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Generic, Protocol

from .trie import ItemTrie, Node


class Availability(Protocol[Node]):
    """What is left of a space."""

    def left(self, node: Node, /) -> int:
        """How many items, at or below it."""

    def full(self, node: Node, /) -> Sequence[Node]:
        """The children below which nothing is left."""


class TakenItems(Generic[Node]):
    """Holds only the nodes that it has counted. It adds to a base, which many tallies may share."""

    __slots__ = ("_base", "_full", "_space", "_taken")

    def __init__(self, space: ItemTrie[Node], base: Availability[Node] | None = None) -> None:
        self._space = space
        self._base = base
        self._taken: dict[Node, int] = {}
        self._full: dict[Node, list[Node]] = {}

    def left(self, node: Node) -> int:
        before = self._base.left(node) if self._base else self._space.size(node)
        return before - self._taken.get(node, 0)

    def full(self, node: Node) -> Sequence[Node]:
        own = self._full.get(node, ())
        before = self._base.full(node) if self._base else ()
        return [*before, *own] if own else before

    def enter(self, parent: Node, child: Node) -> None:
        """Counts one of the items below `child`, whichever it turns out to be."""
        if parent == self._space.root:
            self._taken[parent] = self._taken.get(parent, 0) + 1
        self._taken[child] = self._taken.get(child, 0) + 1
        if not self.left(child):
            self._full.setdefault(parent, []).append(child)

    def take(self, trail: Sequence[Node]) -> None:
        for parent, child in pairwise(trail):
            self.enter(parent, child)

    def plus(self, trail: Sequence[Node]) -> "TakenItems[Node]":
        """A copy that has taken one more item."""
        twin = TakenItems(self._space, self._base)
        twin._taken = self._taken.copy()
        twin._full = self._full | {node: self._full[node].copy() for node in trail if node in self._full}
        twin.take(trail)
        return twin
