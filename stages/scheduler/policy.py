"""Who runs in the next step: first in, first out, and the newest gives way when blocks run out."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...models.groups import Group
from ...models.limits import StepLimits
from ..messages import Drawn, Outcome, Proposed, Settled
from ..parcel import Parcel
from ..plan import Plan
from ..request import Request
from .beams import BeamJob
from .builder import PlanBuilder
from .cache import Cache
from .job import Job
from .parcels import Parcels
from .roster import Roster
from .speculation import Drafter, SpeculativeJob
from .turns import TurnJob


@dataclass(slots=True)
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    def __init__(
        self,
        limits: StepLimits,
        groups: Sequence[Group],
        steps_in_flight: int,
        drafter: Drafter | None = None,
    ) -> None:
        self.drafter = drafter
        self.cache = Cache(groups, limits.tokens)
        self.roster = Roster()
        self.parcels = Parcels(self.cache, self.roster)
        self.totals = Totals()
        self._limits = limits
        self._steps_in_flight = steps_in_flight

    def submit(self, request: Request, parcel: Parcel | None = None) -> None:
        self.roster.add(job := self._kind_of_job(request)(request, self.cache))
        if parcel:
            self.parcels.publish(parcel, job)

    def drop(self, request: Request) -> None:
        """Lets go of a request, finished or not. Does nothing if that has happened already."""
        if self.roster.remove(request):
            self.parcels.started_or_gone(request)
            request.recipient.released()

    def plan(self) -> Plan | None:
        """The next step, if there is work for one and room for it in flight."""
        roster = self.roster
        if roster.unsettled:
            return None if self._has_to_wait() else self._plan_rows()
        if self.drafter and (plan := self.drafter.prepare(roster.running.values(), roster.next_step)):
            roster.launch([])
            return plan
        return self._plan_rows()

    def settle(self, settled: Settled) -> None:
        self.roster.settle(settled.number)
        for outcome in settled.outcomes:
            if isinstance(outcome, Proposed):
                assert self.drafter
                self.drafter.settle(outcome)
            elif job := self.roster.find(outcome.request):
                self._settle(job, outcome)
        self.parcels.hand_out()

    def _kind_of_job(self, request: Request) -> type[Job]:
        if request.config.beam_search:
            return BeamJob
        if request.config.in_turn:
            return TurnJob
        return SpeculativeJob if self.drafter else Job

    def _has_to_wait(self) -> bool:
        """For a step in flight to settle."""
        jobs = self.roster.running.values()
        return (
            len(self.roster.unsettled) == self._steps_in_flight
            or any(job.undecided for job in jobs)
            or bool(self.drafter and self.drafter.waits(jobs))
        )

    def _plan_rows(self) -> Plan | None:
        while True:
            step = PlanBuilder(self.roster.next_step, self._limits, self.cache.pools)
            self._continue_running(step)
            self._start_waiting(step)
            if step.rows:
                self.roster.launch(step.moves.returned)
                self.totals.computed_tokens += step.token_count
                self.totals.drafted_tokens += step.drafted
                self._make_room(step)
                return step.finish()
            if not (self.parcels.hand_out() or self.parcels.give_way() or self._make_room(step)):
                return None

    def _continue_running(self, step: PlanBuilder) -> None:
        jobs = self.roster.running.values()
        wanted = [job.rows_wanted() for job in jobs]
        if newcomers := min(len(self.roster.waiting), self._limits.rows - len(jobs)):
            wanted.append(newcomers)
        for job, rows in zip(jobs, _fair_shares(wanted, self._limits.rows), strict=False):
            job.plan(step, rows)

    def _start_waiting(self, step: PlanBuilder) -> None:
        roster = self.roster
        while (job := roster.next_in_line) and step.room and not step.starved:
            new, running = job.cached_tokens is None, len(roster.running)
            if running == self._limits.rows or job.last_step in roster.unsettled:
                return
            if not job.start(running, step.number):
                return
            roster.run(job)
            self.parcels.started_or_gone(job.request)
            if new:
                self.totals.prompt_tokens += len(job.request.prompt)
                self.totals.cached_tokens += job.cached_tokens or 0
            job.plan(step, 1)

    def _make_room(self, step: PlanBuilder) -> bool:
        """Preempts a request if the step has left a row out for want of blocks."""
        # Blocks that are on their way back may be enough. The oldest request always fits alone.
        if not step.starved or any(self.roster.unsettled.values()) or len(self.roster.running) <= 1:
            return False
        self.roster.preempt()
        self.totals.preemptions += 1
        return True

    def _settle(self, job: Job, outcome: Outcome) -> None:
        self.roster.retire(job, job.settle(outcome))
        self.totals.output_tokens += outcome.output_tokens
        self.totals.accepted_tokens += isinstance(outcome, Drawn) and outcome.after_draft
        if not job.sequences:
            self.drop(job.request)


def _fair_shares(wanted: list[int], rows: int) -> list[int]:
    """Narrow requests get all their rows, and wide ones split the rest."""
    if sum(wanted) <= rows:
        return wanted
    shares = wanted.copy()
    for served, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[index] = min(wanted[index], rows // (len(wanted) - served))
        rows -= shares[index]
    return shares
