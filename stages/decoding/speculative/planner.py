"""Speculative decoding's part in the scheduler puts drafts in the rows.

A drafted position counts as computed only once it is accepted, so nothing is ever rolled back.
"""

from collections.abc import Collection, Iterator
from typing import Any

from ...cache import PendingFrees
from ...requests.request import Request
from ...step.builder import PlanBuilder
from ...step.heads.sampling import Draw
from ..interface import Planner
from ..plain.planner import Drawn, PlainPlanner
from ..sequence import Sequence
from .messages import Proposed, Verification


class SpeculativePlanner(PlainPlanner):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.drafts: dict[Sequence, list[int]] = {}  # The drafter sets these, for the next step only.
        self.proposals: dict[int, int] = {}  # The drafter collects these, by sequence.
        self._in_flight: dict[int, int] = {}  # The draft that each sample follows, until they settle.

    @property
    def waits_for_step(self) -> bool:
        return bool(self._in_flight)

    def draft_budget(self, sequence: Sequence) -> int:
        """How many tokens this sequence may draft in the next step."""
        if not sequence.tables or sequence.computed + 1 != sequence.planned:
            return 0
        return max(0, self.request.max_new_tokens - sequence.planned - 1)

    def plan_rows(self, step: PlanBuilder, rows: int) -> list[Draw]:
        draws = []
        for sequence in self.runnable()[:rows]:
            most = min(self.draft_budget(sequence), step.token_budget - 1, step.row_budget - 1)
            drafts = self.drafts.get(sequence, [])[: max(0, most)]
            if sequence.plan_row(step, drafts):
                logit_row, position = step.add_logit_rows(1 + len(drafts)), sequence.planned
                draws.append(sequence.plan_draw(step, logit_row))
                for depth, draft in enumerate(drafts, 1):
                    draws.append(step.add_draw(sequence.index, position + depth, logit_row + depth))
                    self._in_flight[draws[-1].sample] = draft
        self.drafts.clear()
        return draws

    def sampling(self, step: PlanBuilder, draws: list[Draw]) -> Verification:
        return Verification(self.request, draws, [self._in_flight.get(draw.sample) for draw in draws])

    def settle(self, outcome: Drawn | Proposed) -> PendingFrees:
        if isinstance(outcome, Proposed):
            self.proposals[outcome.sequence] = outcome.token
            return []
        self._in_flight.clear()
        return super().settle(outcome)


def draftable(running: Collection[Planner[Any]]) -> Iterator[tuple[SpeculativePlanner, Sequence]]:
    for planner in running:
        if isinstance(planner, SpeculativePlanner):
            yield from ((planner, each) for each in planner.sequences.values() if planner.draft_budget(each))
