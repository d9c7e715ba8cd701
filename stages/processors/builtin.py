"""The processors behind a request's options."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .tensors import to_device_of

Tokens = NDArray[np.int64]


class LogitBias:
    def __init__(self, bias: Mapping[int, float]) -> None:
        self._tokens = np.array(list(bias), np.int64)
        self._amounts = np.array(list(bias.values()), np.float32)

    def start(self, prompt: Sequence[int]) -> None:
        return None

    def apply(self, states: Sequence[None], logits: Tensor) -> None:
        logits[:, to_device_of(logits, self._tokens)] += to_device_of(logits, self._amounts)

    def advance(self, state: None, token: int) -> None:
        return None


class AllowedTokens:
    """Masks every token but the given ones."""

    def __init__(self, tokens: Collection[int]) -> None:
        self._tokens = np.unique(np.array(tokens, np.int64))

    def start(self, prompt: Sequence[int]) -> None:
        return None

    def apply(self, states: Sequence[None], logits: Tensor) -> None:
        tokens = to_device_of(logits, self._tokens)
        kept = logits.index_select(1, tokens)
        logits.fill_(-torch.inf).index_copy_(1, tokens, kept)

    def advance(self, state: None, token: int) -> None:
        return None


class MinNewTokens:
    """Masks the tokens that would end a sequence. The state counts generated tokens."""

    def __init__(self, minimum: int, stop_token_ids: Collection[int]) -> None:
        self._minimum = minimum
        self._tokens = np.array(list(stop_token_ids), np.int64)

    def start(self, prompt: Sequence[int]) -> int:
        return 0

    def apply(self, states: Sequence[int], logits: Tensor) -> None:
        for row, length in enumerate(states):
            if length < self._minimum:
                logits[row].index_fill_(0, to_device_of(logits, self._tokens), -torch.inf)

    def advance(self, state: int, token: int) -> int:
        return state + 1


@dataclass(frozen=True, slots=True)
class History:
    prompt: Tokens  # All of a request's sequences share this array.
    output: Tokens

    def all_tokens(self) -> Tokens:
        return np.concatenate([self.prompt, self.output])


class _HistoryProcessor:
    def start(self, prompt: Sequence[int]) -> History:
        return History(np.array(prompt, np.int64), np.empty(0, np.int64))

    def advance(self, state: History, token: int) -> History:
        return History(state.prompt, np.append(state.output, token))


class RepetitionPenalty(_HistoryProcessor):
    """Moves the logit of each token in the prompt or the output down by a factor."""

    def __init__(self, factor: float) -> None:
        self._factor = factor

    def apply(self, states: Sequence[History], logits: Tensor) -> None:
        for row, history in zip(logits, states, strict=True):
            tokens = to_device_of(logits, history.all_tokens())
            seen = row[tokens]
            row[tokens] = torch.where(seen > 0, seen / self._factor, seen * self._factor)


class CountPenalty(_HistoryProcessor):
    """Applies the presence and frequency penalties, which count the output only."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence = presence
        self._frequency = frequency

    def apply(self, states: Sequence[History], logits: Tensor) -> None:
        for row, history in zip(logits, states, strict=True):
            tokens, counts = np.unique(history.output, return_counts=True)
            penalties = (self._presence + self._frequency * counts).astype(np.float32)
            row[to_device_of(logits, tokens)] -= to_device_of(logits, penalties)


class NoRepeatNgram(_HistoryProcessor):
    """Masks each token that would repeat an n-gram of the prompt or the output."""

    def __init__(self, size: int) -> None:
        self._size = size

    def apply(self, states: Sequence[History], logits: Tensor) -> None:
        for row, history in zip(logits, states, strict=True):
            row.index_fill_(0, to_device_of(logits, self._banned(history.all_tokens())), -torch.inf)

    def _banned(self, tokens: Tokens) -> Tokens:
        # Keep the positions whose preceding size - 1 tokens equal the last size - 1.
        positions = np.arange(min(self._size - 1, len(tokens)), len(tokens))
        for back in range(1, self._size):
            if not len(positions):
                break
            positions = positions[tokens[positions - back] == tokens[-back]]
        return tokens.take(positions)
