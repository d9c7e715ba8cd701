"""A request whose rows may carry drafts."""

from ...cache import CacheManager, PendingFrees
from ...messages import Drawn, Outcome
from ...requests.request import Request
from ...scheduler.job import Job, Sequence
from ...step.builder import PlanBuilder
from ...step.plan import Draw


class SpeculativeJob(Job):
    """A drafted position counts as computed only once it is accepted, so nothing is ever rolled back."""

    def __init__(self, request: Request, cache: CacheManager) -> None:
        super().__init__(request, cache)
        self.drafts: dict[Sequence, list[int]] = {}  # For the next step only.
        self._checking: set[Sequence] = set()

    @property
    def undecided(self) -> bool:
        return bool(self._checking)

    def room_for_drafts(self, sequence: Sequence) -> int:
        if self.prompt_left or sequence.computed + 1 != sequence.planned:
            return 0
        return max(0, self.request.max_new_tokens - sequence.planned - 1)

    def plan(self, step: PlanBuilder, rows: int) -> None:
        super().plan(step, rows)
        self.drafts.clear()

    def settle(self, outcome: Outcome) -> PendingFrees:
        assert isinstance(outcome, Drawn)
        sequence = self.sequences[outcome.sequence]
        self._checking.discard(sequence)
        if outcome.after_draft:  # Its row was planned as one token.
            sequence.in_flight += 1
            sequence.computed += not self.prompt_left  # Unless it has been preempted since.
        return super().settle(outcome)

    def _plan_output(self, step: PlanBuilder, sequence: Sequence) -> None:
        drafts = self.drafts.get(sequence, [])[: step.room_for_drafts]
        if not drafts:
            super()._plan_output(step, sequence)
        elif self._add_output_row(step, sequence, sequence.output[-1:], drafts):
            for depth, draft in enumerate((None, *drafts)):
                logit_row = step.add_logit_row(before_last=len(drafts) - depth)
                step.add_draw(self.request, Draw(sequence.index, sequence.planned + depth, logit_row, draft))
            sequence.in_flight = 1
            self._checking.add(sequence)
