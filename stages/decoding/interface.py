"""The seam for a way of choosing a request's tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from ...models.step.records import SAMPLE_WORDS
from ..cache import PendingFrees
from ..requests.request import Request
from ..step.builder import PlanBuilder
from ..step.heads.interface import Outcome
from ..step.heads.sampling import Draw, OutputProcessor, Sampler, Sampling
from ..step.plan import Plan
from .sequence import Sequence

OutcomeT = TypeVar("OutcomeT", bound=Outcome)


class Planner(ABC, Generic[OutcomeT]):
    """A decoding's part in the scheduler: which rows a request needs after its prompt."""

    def __init__(self, request: Request) -> None:
        self.request = request
        # The request has ended once none is left.
        self.sequences = {each.index: each for each in self.first_sequences()}

    def first_sequences(self) -> list[Sequence]:
        return [
            Sequence(self.request, index, [*output]) for index, output in self.request.unfinished().items()
        ]

    @property
    def undecided(self) -> bool:
        """Whether the next rows depend on a step in flight. Other requests then wait, to share their step."""
        return False

    def ready(self) -> list[Sequence]:
        """The sequences that want a row."""
        most = self.request.max_new_tokens
        return [each for each in self.sequences.values() if each.computed < each.planned < most]

    def fits(self, step: PlanBuilder, draws: int) -> bool:
        """Whether the step's output has room for so many draws from its next row."""
        return step.has_room(draws * SAMPLE_WORDS)

    def plan_rows(self, step: PlanBuilder, rows: int) -> list[Draw]:
        """Adds up to so many rows to the step, and returns the draws from them."""
        return [each.plan_draw(step) for each in self.ready()[:rows] if each.plan_row(step)]

    def sampling(self, step: PlanBuilder, draws: list[Draw]) -> Sampling:
        """Tells the sampler and the output processor what to do with the draws."""
        return Sampling(self.request, draws)

    @abstractmethod
    def settle(self, outcome: OutcomeT) -> PendingFrees:
        """Takes the output processor's outcome, and returns the blocks that are no longer needed."""


@dataclass(frozen=True, slots=True)
class Decoding:
    """Makes the three parts for each request. Each part keeps its own state, and only its stage calls it."""

    planner: Callable[[Request], Planner[Any]]
    sampler: Callable[[Request], Sampler[Any]]
    output_processor: Callable[[Request], OutputProcessor[Any]]
    streams: bool = True  # Otherwise the caller gets whole sequences at the end, and perhaps fewer.


class Drafter(Protocol):
    """Guesses tokens for speculative decoding. `load` is about the tokens of the next step without drafts."""

    def waits(self, running: Collection[Planner[Any]], load: int) -> bool:
        """Whether to let the steps in flight settle, since it would draft from their tokens."""

    def prepare(self, running: Collection[Planner[Any]], load: int, number: int) -> Plan | None:
        """With no step in flight, gives the planners their drafts, or returns a step that it needs first."""
