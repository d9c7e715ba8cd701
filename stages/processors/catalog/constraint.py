"""Keeps a sequence to whole items, none of them banned and none twice."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from torch import Tensor

from ..interface import Item, NothingLeft
from .taken import Availability, TakenItems
from .trie import Allowed, Branches, ItemTrie, Node


class Cursor(NamedTuple, Generic[Node]):
    """Where a sequence is."""

    trail: tuple[Node, ...]  # From the root, within the present item.
    tally: TakenItems[Node]  # The bans, and its own earlier items.
    items: int = 0
    completed: tuple[Node, ...] = ()  # The trail of the item that its last token completed.
    ended: bool = False
    closed: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class WholeItems(Generic[Node]):
    space: ItemTrie[Node]
    unbanned: Availability[Node]
    max_items: int | None
    may_end_after: int | None  # From this many items on, an end token competes with the next one.

    def start(self, prompt: Sequence[int]) -> Cursor[Node]:
        root = self.space.root
        return Cursor((root,), TakenItems(self.space, self.unbanned), ended=not self.unbanned.left(root))

    def apply(self, states: Sequence[Cursor[Node]], logits: Tensor) -> None:
        self.space.mask(self._choices(states), logits)

    def allowed(self, states: Sequence[Cursor[Node]]) -> Allowed | None:
        return self.space.allowed(self._choices(states))

    def choice(self, state: Cursor[Node], tally: TakenItems[Node]) -> Branches[Node]:
        node, between = state.trail[-1], len(state.trail) == 1
        may_end = between and self.may_end_after is not None and state.items >= self.may_end_after
        return Branches(node, tally.full(node), may_end)

    def advance(self, state: Cursor[Node], token: int) -> Cursor[Node]:
        space, tally = self.space, state.tally
        node = None if state.ended else space.child(state.trail[-1], token)
        if node is None:
            return Cursor(state.trail, tally, state.items, ended=True, closed=True)
        trail = (*state.trail, node)
        if not space.is_leaf(node):
            return Cursor(trail, tally, state.items)
        items = state.items + 1
        if items == self.max_items or tally.left(space.root) == 1:
            return Cursor(trail, tally, items, trail, ended=True, closed=space.is_closing(node))
        return Cursor((space.root,), tally.plus(trail), items, trail)

    def item(self, state: Cursor[Node]) -> Item | None:
        return self.space.item(state.completed) if state.completed else None

    def ended(self, state: Cursor[Node]) -> bool:
        return state.ended

    def closes(self, state: Cursor[Node]) -> bool:
        return state.closed

    def _choices(self, states: Sequence[Cursor[Node]]) -> list[Branches[Node]]:
        if not self.unbanned.left(self.space.root):
            raise NothingLeft
        return [self.choice(state, state.tally) for state in states]
