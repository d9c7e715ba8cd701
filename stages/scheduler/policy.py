"""Who runs in the next step: first in, first out, and the newest gives way when blocks run out."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...models.cache.groups import CacheGroup
from ...models.step.limits import StepLimits
from ..cache import CacheManager
from ..decoding.beam.planner import BeamJob
from ..decoding.distinct.planner import TurnJob
from ..decoding.speculative.drafter import Drafter
from ..decoding.speculative.planner import SpeculativeJob
from ..messages import Drawn, Outcome, Proposed, Settled
from ..requests.request import Request
from ..requests.transfer import KVTransfer
from ..step.builder import PlanBuilder
from ..step.plan import Plan
from .job import Job
from .queues import RequestQueues
from .transfers import KVTransfers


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
        groups: Sequence[CacheGroup],
        steps_in_flight: int,
        drafter: Drafter | None = None,
    ) -> None:
        self.drafter = drafter
        self.cache = CacheManager(groups, limits.tokens)
        self.queues = RequestQueues()
        self.transfers = KVTransfers(self.cache, self.queues)
        self.totals = Totals()
        self._limits = limits
        self._steps_in_flight = steps_in_flight

    def submit(self, request: Request, transfer: KVTransfer | None = None) -> None:
        self.queues.add(job := self._kind_of_job(request)(request, self.cache))
        if transfer:
            self.transfers.publish(transfer, job)

    def drop(self, request: Request) -> None:
        """Lets go of a request, finished or not. Does nothing if that has happened already."""
        if self.queues.remove(request):
            self.transfers.started_or_gone(request)
            request.recipient.released()

    def plan(self) -> Plan | None:
        """The next step, if there is work for one and room for it in flight."""
        queues = self.queues
        if queues.unsettled:
            return None if self._has_to_wait() else self._plan_rows()
        if self.drafter and (plan := self.drafter.prepare(queues.running.values(), queues.next_step)):
            queues.launch([])
            return plan
        return self._plan_rows()

    def settle(self, settled: Settled) -> None:
        self.queues.settle(settled.number)
        for outcome in settled.outcomes:
            if isinstance(outcome, Proposed):
                assert self.drafter
                self.drafter.settle(outcome)
            elif job := self.queues.find(outcome.request):
                self._settle(job, outcome)
        self.transfers.hand_out()

    def _kind_of_job(self, request: Request) -> type[Job]:
        if request.config.beam_search:
            return BeamJob
        if request.config.in_turn:
            return TurnJob
        return SpeculativeJob if self.drafter else Job

    def _has_to_wait(self) -> bool:
        """For a step in flight to settle."""
        jobs = self.queues.running.values()
        return (
            len(self.queues.unsettled) == self._steps_in_flight
            or any(job.undecided for job in jobs)
            or bool(self.drafter and self.drafter.waits(jobs))
        )

    def _plan_rows(self) -> Plan | None:
        while True:
            step = PlanBuilder(self.queues.next_step, self._limits, self.cache.pools)
            self._continue_running(step)
            self._start_waiting(step)
            if step.rows:
                self.queues.launch(step.cache_ops.returned)
                self.totals.computed_tokens += step.token_count
                self.totals.drafted_tokens += step.drafted
                self._make_room(step)
                return step.finish()
            if not (self.transfers.hand_out() or self.transfers.give_way() or self._make_room(step)):
                return None

    def _continue_running(self, step: PlanBuilder) -> None:
        jobs = self.queues.running.values()
        wanted = [job.rows_wanted() for job in jobs]
        if newcomers := min(len(self.queues.waiting), self._limits.rows - len(jobs)):
            wanted.append(newcomers)
        for job, rows in zip(jobs, _fair_shares(wanted, self._limits.rows), strict=False):
            job.plan(step, rows)

    def _start_waiting(self, step: PlanBuilder) -> None:
        queues = self.queues
        while (job := queues.next_in_line) and step.room and not step.starved:
            new, running = job.cached_tokens is None, len(queues.running)
            if running == self._limits.rows or job.last_step in queues.unsettled:
                return
            if not job.start(running, step.number):
                return
            queues.run(job)
            self.transfers.started_or_gone(job.request)
            if new:
                self.totals.prompt_tokens += len(job.request.prompt)
                self.totals.cached_tokens += job.cached_tokens or 0
            job.plan(step, 1)

    def _make_room(self, step: PlanBuilder) -> bool:
        """Preempts a request if the step has left a row out for want of blocks."""
        # Blocks that are on their way back may be enough. The oldest request always fits alone.
        if not step.starved or any(self.queues.unsettled.values()) or len(self.queues.running) <= 1:
            return False
        self.queues.preempt()
        self.totals.preemptions += 1
        return True

    def _settle(self, job: Job, outcome: Outcome) -> None:
        self.queues.retire(job, job.settle(outcome))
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
