"""Lets a sequence think, within its budget, before a grammar or a catalog constrains its answer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .interface import Allowed, Constraint, Item, LogitsProcessor
from .tensors import to_device_of


class ThinkingTokens(NamedTuple):
    start_id: int
    end_id: int
    separator: tuple[int, ...]  # The model was taught to put these line breaks before its answer.


class ReasoningState(NamedTuple):
    """A sequence thinks, writes the separator, and then answers. The defaults mean that it is answering."""

    answer: Any  # This is the inner processor's state.
    may_open: bool = False  # The first token decides whether the sequence thinks at all.
    used: int | None = None  # How many tokens it has thought for, or None if it is not thinking.
    separator: tuple[int, ...] = ()  # These tokens are still to come before the answer.

    @property
    def answering(self) -> bool:
        return self.used is None and not self.separator


@dataclass(frozen=True, slots=True, eq=False)
class ReasoningProcessor:
    inner: LogitsProcessor[Any] | None  # It constrains the answer, and has to mask in place.
    tokens: ThinkingTokens
    opened: bool  # Whether the prompt has already opened the thinking.
    budget: int | None
    eos_token_ids: Collection[int]

    def start(self, prompt: Sequence[int]) -> ReasoningState:
        answer = self.inner.start(prompt) if self.inner else None
        return ReasoningState(answer, used=0) if self.opened else ReasoningState(answer, may_open=True)

    def apply(self, states: Sequence[ReasoningState], logits: Tensor) -> None:
        start = 0
        for answering, group in groupby(states, lambda state: state.answering):
            run = list(group)
            rows = logits[start : start + len(run)]
            start += len(run)
            if answering:
                self._mask_answer(run, rows)
            else:
                for state, row in zip(run, rows, strict=True):
                    self._mask_thinking(state, row)

    def advance(self, state: ReasoningState, token: int) -> ReasoningState:
        if state.may_open and token == self.tokens.start_id:
            return ReasoningState(state.answer, used=0)
        if state.answering:
            return ReasoningState(self.inner.advance(state.answer, token) if self.inner else None)
        if state.used is None:
            return ReasoningState(state.answer, separator=state.separator[1:])
        if token == self.tokens.end_id:
            return ReasoningState(state.answer, separator=self.tokens.separator if self.inner else ())
        return ReasoningState(state.answer, used=state.used + 1)

    def _mask_answer(self, states: Sequence[ReasoningState], logits: Tensor) -> None:
        if not self.inner:
            return
        opening = logits[:, self.tokens.start_id].clone()
        self.inner.apply([state.answer for state in states], logits)
        for row, state in enumerate(states):
            if state.may_open:
                logits[row, self.tokens.start_id] = opening[row]

    def _mask_thinking(self, state: ReasoningState, row: Tensor) -> None:
        if state.used is None:
            _force(row, state.separator[0])
        elif self.budget is not None and state.used >= self.budget:
            _force(row, self.tokens.end_id)
        elif self.inner:  # An answer has to follow.
            row.index_fill_(0, to_device_of(row, np.fromiter(self.eos_token_ids, np.int64)), -torch.inf)


@dataclass(frozen=True, slots=True, eq=False)
class ReasoningConstraint(ReasoningProcessor):
    """Wraps a `Constraint`, so that the dispatcher can follow the answer's items too."""

    inner: Constraint[Any]

    def allowed(self, states: Sequence[ReasoningState]) -> Allowed | None:
        if all(state.answering and not state.may_open for state in states):
            return self.inner.allowed([state.answer for state in states])
        return None

    def item(self, state: ReasoningState) -> Item | None:
        return self.inner.item(state.answer)

    def ended(self, state: ReasoningState) -> bool:
        return self.inner.ended(state.answer)

    def is_end_marker(self, state: ReasoningState) -> bool:
        return self.inner.is_end_marker(state.answer)


def _force(row: Tensor, token: int) -> None:
    """Masks all other tokens. This one keeps its logit, which ranks beams, or gets 0 if it was masked."""
    logit = row[token].nan_to_num(neginf=0.0)
    row.fill_(-torch.inf)
    row[token] = logit
