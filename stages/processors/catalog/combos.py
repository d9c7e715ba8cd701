"""The `ItemTrie` of a request without a catalog, in which any `length` tokens make an item."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..interface import Item
from ..tensors import to_device_of
from .trie import Branches

Prefix = tuple[int, ...]  # A node is the tokens that lead to it.


class TokenCombos:
    root: Prefix = ()

    def __init__(self, length: int, vocab_size: int, stop_token_ids: frozenset[int]) -> None:
        self._length = length
        self._stops = stop_token_ids  # They are in no item.
        self._usable_tokens = vocab_size - len(stop_token_ids)

    def child(self, node: Prefix, token: int) -> Prefix | None:
        return None if token in self._stops else (*node, token)

    def size(self, node: Prefix) -> int:
        return int(self._usable_tokens ** (self._length - len(node)))

    def is_leaf(self, node: Prefix) -> bool:
        return len(node) == self._length

    def is_closing(self, leaf: Prefix) -> bool:
        return False

    def item(self, path: Sequence[Prefix]) -> Item:
        return Item(ids=[], token_ids=list(path[-1]))

    def allowed(self, branches: Sequence[Branches[Prefix]]) -> None:
        return None

    def mask(self, branches: Sequence[Branches[Prefix]], logits: Tensor) -> None:
        masked: list[int] = []  # These are indices into the flattened logits.
        for row, branch in enumerate(branches):
            start = row * logits.shape[1]
            masked += (start + child[-1] for child in branch.exhausted)
            masked += (start + token for token in self._stops if not branch.may_end)
        logits.view(-1).index_fill_(0, to_device_of(logits, np.array(masked, np.int64)), -torch.inf)
