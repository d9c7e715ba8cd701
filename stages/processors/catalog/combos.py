"""The items of a request without a catalog: any tokens, so many at a time. A node is a prefix."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..interface import Item
from ..tensors import to_device_of
from .trie import Branches

Prefix = tuple[int, ...]


class TokenCombos:
    root: Prefix = ()

    def __init__(self, length: int, vocab_size: int, stop_token_ids: frozenset[int]) -> None:
        self._length = length
        self._stops = stop_token_ids  # They are in no item.
        self._alphabet = vocab_size - len(stop_token_ids)

    def child(self, node: Prefix, token: int) -> Prefix | None:
        return None if token in self._stops else (*node, token)

    def size(self, node: Prefix) -> int:
        return int(self._alphabet ** (self._length - len(node)))

    def is_leaf(self, node: Prefix) -> bool:
        return len(node) == self._length

    def is_closing(self, leaf: Prefix) -> bool:
        return False

    def item(self, trail: Sequence[Prefix]) -> Item:
        return Item(ids=[], token_ids=list(trail[-1]))

    def allowed(self, choices: Sequence[Branches[Prefix]]) -> None:
        return None

    def mask(self, choices: Sequence[Branches[Prefix]], logits: Tensor) -> None:
        places: list[int] = []
        for row, choice in enumerate(choices):
            start = row * logits.shape[1]
            places += (start + child[-1] for child in choice.full)
            places += (start + token for token in self._stops if not choice.may_end)
        logits.view(-1).index_fill_(0, to_device_of(logits, np.array(places, np.int64)), -torch.inf)
