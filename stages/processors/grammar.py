"""Keeps a sequence to a grammar. It may end only where the grammar is complete."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from .tensors import to_device_of

if TYPE_CHECKING:
    from llguidance import LLMatcher


class GrammarState:
    """A place in a grammar. Its matcher never takes another token: a copy does."""

    __slots__ = ("_bits", "_matcher")

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._bits: bytes | None = None

    @property
    def bits(self) -> bytes:
        """One for each token that may come next, the lowest first."""
        if self._bits is None:
            self._bits = self._matcher.compute_bitmask()
        return self._bits

    @property
    def error(self) -> str:
        return self._matcher.get_error().partition("\n")[0]

    def allows(self, token: int) -> bool:
        return bool(self.bits[token // 8] >> token % 8 & 1)

    def after(self, token: int) -> GrammarState:
        matcher = self._matcher.deep_copy()
        matcher.consume_token(token)
        return GrammarState(matcher)


class Grammar:
    """The state is None past the end, or past a drafted token that is not allowed. Nobody reads such rows."""

    def __init__(self, matcher: LLMatcher, eos_token_ids: Collection[int]) -> None:
        self._start = GrammarState(matcher)
        self._eos_token_ids = eos_token_ids

    def start(self, prompt: Sequence[int]) -> GrammarState | None:
        return self._start

    def apply(self, states: Sequence[GrammarState | None], logits: Tensor) -> None:
        for row, state in zip(logits, states, strict=True):
            if state is None:
                continue
            masked = np.unpackbits(~np.frombuffer(state.bits, np.uint8), count=len(row), bitorder="little")
            if state.error:  # Its mask would end the sequence as if it were complete.
                raise ValueError(f"the grammar cannot go on: {state.error}")
            row.masked_fill_(to_device_of(logits, masked.view(np.bool_)), -torch.inf)

    def advance(self, state: GrammarState | None, token: int) -> GrammarState | None:
        if state is None or token in self._eos_token_ids or not state.allows(token):
            return None
        return state.after(token)
