"""The planner orders draws by position and then by index, whatever the load, and makes none past a stop."""

from ...step.builder import PlanBuilder
from ...step.heads.sampling import Draw
from ..plain.planner import PlainPlanner
from ..sequence import Sequence


class DistinctPlanner(PlainPlanner):
    @property
    def waits_for_step(self) -> bool:
        return any(sequence.in_flight for sequence in self.sequences.values()) and not self.runnable()

    def runnable(self) -> list[Sequence]:
        position = min(len(sequence.output) for sequence in self.sequences.values())
        return [sequence for sequence in super().runnable() if sequence.planned == position]

    def plan_rows(self, step: PlanBuilder, rows: int) -> list[Draw]:
        draws = []
        for sequence in self.runnable()[:rows]:
            if not sequence.plan_row(step):
                break  # No later sequence may draw before this one.
            draws.append(sequence.plan_draw(step))
        return draws
