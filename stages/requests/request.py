"""An admitted request, and the caller's side of it as the stages see that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ...models.step.row import Span
from ..processors.interface import Constraint, Item, LogitsProcessor
from .block_hashes import BlockHashes
from .config import GenerationConfig

if TYPE_CHECKING:
    from ..processors.catalog.catalog import Catalog

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    logprob: float
    top_logprobs: Mapping[int, float]


@dataclass(frozen=True, slots=True)
class Finish:
    finish_reason: FinishReason
    stop_reason: str | int | None = None
    score: float | None = None  # Of a beam.


class Delta(NamedTuple):
    """What one draw adds to a sequence."""

    token: Token | None = None
    text: str = ""
    item: Item | None = None
    ending: Finish | None = None


class Detokenizer(Protocol):
    """Turns one sequence's tokens into text. Each call gives the new text, and any stop string it met."""

    def add(self, token: int, *, may_stop: bool) -> tuple[str, str | None]: ...

    def flush(self, *, may_stop: bool) -> tuple[str, str | None]:
        """Gives up the text that was held back."""

    def fork(self) -> "Detokenizer": ...


class Recipient(Protocol):
    """No method waits, so a slow caller never holds a stage up."""

    @property
    def listening(self) -> bool: ...

    def new_detokenizer(self) -> Detokenizer: ...

    def started(self, cached_tokens: int) -> None:
        """The request has its first blocks."""

    def scored(self, tokens: list[Token]) -> None:
        """The next tokens of the prompt, from its second on."""

    def read_out(self, hidden_state: NDArray[np.float32]) -> None:
        """The final hidden state of the prompt's last position."""

    def expect(self, sequences: int) -> None:
        """A search has this many results, which may be fewer than were asked for. They follow."""

    def generated(self, index: int, delivery: Delta) -> None: ...

    def fail(self, error: Exception) -> None:
        """Raises the error to the caller, and aborts the request."""

    def released(self) -> None:
        """The scheduler has let go of the request, finished or aborted. Nothing follows."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ResumeState:
    """What a request has behind it when it comes to a scheduler. The caller has been given all of it."""

    started: bool = False  # In this engine, whose totals count its prompt already.
    outputs: Mapping[int, tuple[int, ...]] = field(default_factory=dict)  # By sequence.
    ended: frozenset[int] = frozenset()
    states: Mapping[int, tuple[Any, ...]] = field(default_factory=dict)  # Of processors, after the outputs.


@dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """Checked, and with every default filled in."""

    prompt: tuple[int, ...]
    config: GenerationConfig
    max_new_tokens: int
    seed: int
    stop_token_ids: frozenset[int]  # End-of-sequence among them, unless it is ignored.
    processors: tuple[LogitsProcessor[Any], ...]
    processor_states: tuple[Any, ...]  # What each processor's `start` gave.
    constraint: Constraint[Any] | None = None  # The last processor does its masking.
    catalog: "Catalog | None" = None
    chat: bool = False  # The prompt was made from messages.
    spans: tuple[Span, ...] = ()  # In order and apart.
    keys: BlockHashes | None  # None keeps it out of the prefix cache.
    recipient: Recipient
    past: ResumeState = ResumeState()

    @property
    def catalog_version(self) -> str | None:
        return self.catalog.version if self.catalog else None

    @property
    def constraint_state(self) -> Any:
        """Before the first token."""
        return self.processor_states[-1] if self.constraint else None

    @property
    def length_penalty(self) -> float:
        """A catalog's items compete by their plain probabilities, unless the caller says otherwise."""
        if self.config.length_penalty is not None:
            return self.config.length_penalty
        return 0.0 if self.catalog else 1.0

    def unfinished(self) -> dict[int, tuple[int, ...]]:
        """The sequences that it comes with, and the output of each."""
        indices = range(self.config.num_return_sequences)
        return {index: self.past.outputs.get(index, ()) for index in indices if index not in self.past.ended}
