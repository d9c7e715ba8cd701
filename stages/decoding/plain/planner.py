"""Plain decoding's part in the scheduler."""

from dataclasses import dataclass

from ...cache import PendingFrees
from ...step.heads.interface import Outcome
from ..interface import Planner


@dataclass(frozen=True, slots=True, kw_only=True)
class Drawn(Outcome):
    tokens: list[tuple[int, int]]  # Each sequence's index and token, in the order of their draws.
    finished: list[int]  # The sequences that have ended with these.


class PlainPlanner(Planner[Drawn]):
    def settle(self, outcome: Drawn) -> PendingFrees:
        for index, token in outcome.tokens:
            self.sequences[index].append(token)
        return [blocks for index in outcome.finished for blocks in self.sequences.pop(index).free()]
