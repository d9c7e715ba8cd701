"""The seam through which penalties, masks and callers' own rules change logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar, runtime_checkable

if TYPE_CHECKING:
    from torch import Tensor

State = TypeVar("State")


@runtime_checkable
class LogitsProcessor(Protocol[State]):
    """Keeps what it knows of a sequence in a state, which is a value: sequences may share one.

    The methods run on the engine's threads. An exception fails only the request.
    """

    def start(self, prompt_token_ids: Sequence[int], /) -> State:
        """The state before the first generated token."""

    def apply(self, states: Sequence[State], logits: Tensor, /) -> Tensor | None:
        """Changes float32 logits, [len(states), vocabulary], in place, or returns new ones."""

    def advance(self, state: State, token: int, /) -> State:
        """The state after `token`. Must leave `state` as it is."""
