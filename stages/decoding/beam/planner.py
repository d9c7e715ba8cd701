"""A beam search's part in the scheduler replaces its sequences after each round."""

from ....models.step.records import CANDIDATE, CANDIDATE_WORDS, SAMPLE_WORDS
from ...cache import PendingFrees
from ...requests.request import Request
from ...step.builder import PlanBuilder
from ...step.heads.sampling import Draw
from ..interface import Planner
from ..sequence import Sequence
from .messages import ROOT, Beam, BeamSlice, NextRound


class BeamPlanner(Planner[NextRound]):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.sequences = {0: Sequence(request, 0)}
        self._beams: tuple[Beam, ...] = (ROOT,)

    @property
    def waits_for_step(self) -> bool:
        return all(sequence.in_flight for sequence in self.sequences.values())

    def runnable(self) -> list[Sequence]:
        return [sequence for sequence in super().runnable() if not sequence.in_flight]

    def output_fits(self, step: PlanBuilder, draws: int) -> bool:
        return step.has_room(draws * SAMPLE_WORDS + self._candidates() * CANDIDATE_WORDS)

    def plan_rows(self, step: PlanBuilder, rows: int) -> list[Draw]:
        return super().plan_rows(step, rows) if self.output_fits(step, 1) else []

    def sampling(self, step: PlanBuilder, draws: list[Draw]) -> BeamSlice:
        return BeamSlice(self.request, draws, self._beams, step.add_section(CANDIDATE, self._candidates()))

    def settle(self, outcome: NextRound) -> PendingFrees:
        """Blocks and tokens follow the parents. A child copies a shared block only when it writes to it."""
        parents = {beam: self.sequences[index] for index, beam in enumerate(self._beams)}
        self._beams, self.sequences = outcome.beams, {}
        for index, beam in enumerate(self._beams):
            assert beam.parent
            assert beam.token
            parent = parents[beam.parent]
            self.sequences[index] = Sequence(
                self.request,
                index,
                [*parent.output, beam.token.id],
                computed=parent.computed,
                tables=parent.tables and parent.tables.fork(),
                shares_output=False,  # Most beams are dropped, and would only evict useful blocks.
            )
        return [blocks for parent in parents.values() for blocks in parent.free()]

    def _candidates(self) -> int:
        """How many a slice has to offer, so that the beams stay full even if the best ones end."""
        position = len(self.sequences[0].output)
        width = self.request.config.beam_width(position)
        if position + 1 == self.request.max_new_tokens:
            return width
        return width * min(max(2, 1 + len(self.request.stop_token_ids)), 4)
