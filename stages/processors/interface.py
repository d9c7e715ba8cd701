"""The seam through which penalties, masks and callers' own rules change logits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar, runtime_checkable

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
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


@dataclass(frozen=True, slots=True, kw_only=True)
class Item:
    """A whole item in a sequence's output."""

    ids: list[str | int]  # The caller's own, from the catalog.
    token_ids: list[int]


class Constraint(LogitsProcessor[State], Protocol[State]):
    """A processor that only masks, and that knows where items and the sequence end.

    The dispatcher follows each sequence with states of its own, so the methods have to be pure. A row may
    be computed past its sequence's end: a state that has ended takes any token.
    """

    def allowed(self, states: Sequence[State], /) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
        """What `apply` would leave, as rows and tokens in ascending order. None if that is most tokens."""

    def item(self, state: State, /) -> Item | None:
        """The item that the last token completed."""

    def ended(self, state: State, /) -> bool:
        """Whether the sequence stops here."""

    def closes(self, state: State, /) -> bool:
        """Whether the last token was an end marker, which is no part of the text."""


class NothingLeft(Exception):
    """Raised by `apply` for a sequence that stops here, without another token."""
