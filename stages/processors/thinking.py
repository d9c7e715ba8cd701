"""Lets a sequence think, for as long as its budget allows, before the rules of its answer apply."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .interface import Constraint, Item, LogitsProcessor
from .tensors import to_device_of


class ThinkingTokens(NamedTuple):
    opens: int
    closes: int
    gap: tuple[int, ...]  # The line breaks that the model was taught to put before its answer.


class ReasoningState(NamedTuple):
    """Where a sequence is. With nothing but `answer`, it is answering."""

    answer: Any  # The state of the answer's rules.
    may_open: bool = False  # The first token decides whether it thinks at all.
    spent: int | None = None  # While it thinks, on how many tokens.
    gap: tuple[int, ...] = ()  # Still to come, between the thinking and the answer.

    @property
    def under_rules(self) -> bool:
        return self.spent is None and not self.gap


@dataclass(frozen=True, slots=True, eq=False)
class ReasoningProcessor:
    rules: LogitsProcessor[Any] | None  # Of the answer. They mask in place.
    tokens: ThinkingTokens
    opened: bool  # By the prompt.
    budget: int | None
    eos_token_ids: Collection[int]

    def start(self, prompt: Sequence[int]) -> ReasoningState:
        answer = self.rules.start(prompt) if self.rules else None
        return ReasoningState(answer, spent=0) if self.opened else ReasoningState(answer, may_open=True)

    def apply(self, states: Sequence[ReasoningState], logits: Tensor) -> None:
        start = 0
        for under_rules, run in groupby(states, lambda state: state.under_rules):
            own = list(run)
            rows, start = logits[start : start + len(own)], start + len(own)
            if under_rules:
                self._answer(own, rows)
            else:
                for state, row in zip(own, rows, strict=True):
                    self._think(state, row)

    def advance(self, state: ReasoningState, token: int) -> ReasoningState:
        if state.may_open and token == self.tokens.opens:
            return ReasoningState(state.answer, spent=0)
        if state.under_rules:
            return ReasoningState(self.rules.advance(state.answer, token) if self.rules else None)
        if state.spent is None:
            return ReasoningState(state.answer, gap=state.gap[1:])
        if token == self.tokens.closes:
            return ReasoningState(state.answer, gap=self.tokens.gap if self.rules else ())
        return ReasoningState(state.answer, spent=state.spent + 1)

    def _answer(self, states: Sequence[ReasoningState], logits: Tensor) -> None:
        if not self.rules:
            return
        opening = logits[:, self.tokens.opens].clone()
        self.rules.apply([state.answer for state in states], logits)
        for row, state in enumerate(states):
            if state.may_open:
                logits[row, self.tokens.opens] = opening[row]

    def _think(self, state: ReasoningState, row: Tensor) -> None:
        if state.spent is None:
            _force(row, state.gap[0])
        elif self.budget is not None and state.spent >= self.budget:
            _force(row, self.tokens.closes)
        elif self.rules:  # An answer has to follow.
            row.index_fill_(0, to_device_of(row, np.fromiter(self.eos_token_ids, np.int64)), -torch.inf)


@dataclass(frozen=True, slots=True, eq=False)
class ReasoningConstraint(ReasoningProcessor):
    """For rules that the dispatcher follows too."""

    rules: Constraint[Any]

    def allowed(self, states: Sequence[ReasoningState]) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
        if all(state.under_rules and not state.may_open for state in states):
            return self.rules.allowed([state.answer for state in states])
        return None

    def item(self, state: ReasoningState) -> Item | None:
        return self.rules.item(state.answer)

    def ended(self, state: ReasoningState) -> bool:
        return self.rules.ended(state.answer)

    def closes(self, state: ReasoningState) -> bool:
        return self.rules.closes(state.answer)


def _force(row: Tensor, token: int) -> None:
    """The token keeps its logit, by which beams are ranked, unless a ban on repeats has masked it."""
    logit = row[token].nan_to_num(neginf=0.0)
    row.fill_(-torch.inf)[token] = logit
