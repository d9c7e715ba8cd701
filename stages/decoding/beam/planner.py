"""A beam search in the scheduler: its sequences are replaced after each round of draws."""

from ....models.step.records import candidate_samples
from ...cache import CacheManager, PendingFrees
from ...messages import Outcome, Regrouped
from ...requests.request import Request
from ...scheduler.job import Job, Sequence
from ...step.builder import PlanBuilder
from .beam import ROOT, Beam


class BeamJob(Job):
    """A round gives every beam one row. It takes several steps if it is wider than one."""

    def __init__(self, request: Request, cache: CacheManager) -> None:
        super().__init__(request, cache)
        self.sequences = {0: Sequence(0)}
        self._beams: tuple[Beam, ...] = (ROOT,)

    @property
    def undecided(self) -> bool:
        return all(sequence.in_flight for sequence in self.sequences.values())

    def plan(self, step: PlanBuilder, rows: int) -> None:
        if candidate_samples(self._candidates()) < step.draws_left:
            super().plan(step, rows)

    def settle(self, outcome: Outcome) -> PendingFrees:
        """Blocks and tokens follow the parents. A child copies a shared block only when it writes to it."""
        assert isinstance(outcome, Regrouped)
        parents = {beam: self.sequences[index] for index, beam in enumerate(self._beams)}
        self._beams, self.sequences = outcome.beams, {}
        for index, beam in enumerate(self._beams):
            assert beam.parent
            assert beam.token
            parent = parents[beam.parent]
            self.sequences[index] = Sequence(
                index, [*parent.output, beam.token.id], computed=parent.computed, tables=parent.tables.fork()
            )
        return [each for parent in parents.values() for each in parent.tables.leave()]

    def _behind(self) -> list[Sequence]:
        return [sequence for sequence in super()._behind() if not sequence.in_flight]

    def _plan_draws(self, step: PlanBuilder, sequences: list[Sequence]) -> None:
        super()._plan_draws(step, sequences)
        step.add_selection(self.request, self._beams, self._candidates())

    def _publish_output(self, sequence: Sequence) -> None:
        """Most beams are dropped, and would only push useful blocks out of the prefix cache."""

    def _candidates(self) -> int:
        """How many a slice has to offer, so that the beams stay full even if the best ones end."""
        position = len(self.sequences[0].output)
        width = self.request.config.beam_width(position)
        if position + 1 == self.request.max_new_tokens:
            return width
        return width * min(max(2, 1 + len(self.request.stop_token_ids)), 4)
