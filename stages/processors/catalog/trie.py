"""The seam between the constraint and a set of items, which it sees as a prefix tree."""

from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..interface import Item

Node = TypeVar("Node", bound=Hashable)
Allowed = tuple[NDArray[np.int64], NDArray[np.int64]]  # Rows and tokens, ascending.


class Branches(NamedTuple, Generic[Node]):
    """What one row may draw."""

    node: Node
    full: Sequence[Node]  # The children below which no item is left.
    may_end: bool  # Whether the sequence may end here, between two items.


class ItemTrie(Protocol[Node]):
    @property
    def root(self) -> Node: ...

    def child(self, node: Node, token: int, /) -> Node | None: ...

    def size(self, node: Node, /) -> int:
        """How many items are at or below it."""

    def is_leaf(self, node: Node, /) -> bool: ...

    def is_closing(self, leaf: Node, /) -> bool:
        """Whether the token that leads to it only marks the item's end."""

    def item(self, trail: Sequence[Node], /) -> Item:
        """The item at the end of these nodes, which start with the root."""

    def allowed(self, choices: Sequence[Branches[Node]], /) -> Allowed | None:
        """None if that is most tokens."""

    def mask(self, choices: Sequence[Branches[Node]], logits: Tensor, /) -> None: ...
