"""The items of a catalog. It never changes, so any number of requests and threads share it."""

from collections.abc import Collection, Sequence
from itertools import accumulate

import numpy as np
from torch import Tensor

from ..interface import Item
from ..tensors import keep_only
from .ids import Id, Ids
from .tree import Numbers, Tree
from .trie import Allowed, Branches


class Catalog:
    root = 0

    def __init__(self, tree: Tree, ids: Ids, end_token: int | None, version: str) -> None:
        self.tree = tree
        self.version = version
        self.child, self.is_leaf = tree.child, tree.is_leaf
        self.ids = ids
        self._tokens = np.asarray(tree.tokens)
        # If an item starts with the end token, that token cannot also end a run of items.
        self._end_of_run = None if end_token is None or tree.child(0, end_token) else end_token
        self.end_token = end_token

    def size(self, node: int) -> int:
        return self.tree.sizes[node]

    def is_closing(self, leaf: int) -> bool:
        return bool(self.tree.closing[leaf])

    def item(self, trail: Sequence[int]) -> Item:
        tokens, leaf = self.tree.tokens, trail[-1]
        return Item(
            ids=list(dict.fromkeys(self.ids[row] for row in self.tree.rows_at(leaf))),
            token_ids=[tokens[node] for node in trail[1 : len(trail) - self.is_closing(leaf)]],
        )

    def excluded(self, ids: Collection[Id]) -> Numbers:
        """The leaves of the items that have no other ids than these."""
        leaves, rows = np.unique(np.take(self.tree.leaves, self.ids.rows_of(ids)), return_counts=True)
        first_row = np.asarray(self.tree.first_row)
        whole: Numbers = leaves[rows == first_row[leaves + 1] - first_row[leaves]]
        return whole

    def leaf_below(self, node: int) -> int | None:
        """The leaf of the item whose last token leads to this node, if there is such an item."""
        if self.is_leaf(node):
            return None if self.is_closing(node) else node
        leaf = None if self.end_token is None else self.child(node, self.end_token)
        return leaf if leaf and self.is_closing(leaf) else None

    def allowed(self, choices: Sequence[Branches[int]]) -> Allowed:
        first_child = self.tree.first_child
        spans = [slice(first_child[choice.node], first_child[choice.node + 1]) for choice in choices]
        counts = [span.stop - span.start for span in spans]
        tokens = np.concatenate([self._tokens[span] for span in spans], dtype=np.int64)
        rows = np.arange(len(choices)).repeat(counts)
        ends = zip(choices, spans, accumulate(counts), strict=True)
        if full := [np.add(choice.full, end - span.stop) for choice, span, end in ends if choice.full]:
            places = np.concatenate(full)
            rows, tokens = np.delete(rows, places), np.delete(tokens, places)
        ending = [row for row, choice in enumerate(choices) if choice.may_end]
        if ending and (end := self._end_of_run) is not None:
            places = (rows << 32 | tokens).searchsorted(np.array(ending) << 32 | end)
            rows, tokens = np.insert(rows, places, ending), np.insert(tokens, places, end)
        return rows, tokens

    def mask(self, choices: Sequence[Branches[int]], logits: Tensor) -> None:
        keep_only(*self.allowed(choices), logits, out=logits)
