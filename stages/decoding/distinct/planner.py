"""A request whose sequences draw in turn, because each draw depends on those before it."""

from ...scheduler.job import Job, Sequence
from ...step.builder import PlanBuilder


class TurnJob(Job):
    """Draws go by position and then by index, whatever the load, and none is made past a stop."""

    @property
    def undecided(self) -> bool:
        return any(sequence.in_flight for sequence in self.sequences.values()) and not self.rows_wanted()

    def _behind(self) -> list[Sequence]:
        position = min(len(sequence.output) for sequence in self.sequences.values())
        return [sequence for sequence in super()._behind() if sequence.planned == position]

    def _plan_outputs(self, step: PlanBuilder, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._plan_output(step, sequence)
            if not sequence.in_flight:
                break
