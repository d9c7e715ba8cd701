"""Who runs in the next step: first in, first out, and the newest gives way when blocks run out."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from ...models.groups import Group
from ...models.limits import StepLimits
from ..messages import Drawn, Proposed, Settled
from ..parcel import Parcel
from ..plan import Plan
from ..request import Request
from .beams import BeamJob
from .builder import PlanBuilder
from .cache import Cache, Returned, release
from .job import Job
from .parcels import Parcels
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
        self.parcels = Parcels(self.cache)
        self.waiting: OrderedDict[Request, Job] = OrderedDict()
        self.running: dict[Request, Job] = {}
        self.totals = Totals()
        self.planned_steps = 0
        self._limits = limits
        self._steps_in_flight = steps_in_flight
        # For each step in flight, the blocks that are released when it settles.
        self._unsettled: dict[int, Returned] = {}

    @property
    def idle(self) -> bool:
        return not (self.running or self.waiting or self._unsettled)

    def submit(self, request: Request, parcel: Parcel | None = None) -> None:
        plain = SpeculativeJob if self.drafter else Job
        kind = BeamJob if request.config.beam_search else TurnJob if request.in_turn else plain
        self.waiting[request] = kind(request, self.cache)
        if parcel:
            self.parcels.publish(parcel, request)
            self.waiting[request].received = parcel.keys

    def fill(self, parcel: Parcel) -> None:
        self.waiting[parcel.request] = self.parcels.fill(parcel)

    def reserve(self, parcel: Parcel) -> None:
        """A preempted request comes first, so while one waits there is no room."""
        if self.waiting and next(iter(self.waiting.values())).last_step >= 0:
            parcel.ready.set()
        else:
            self.parcels.reserve(parcel, len(self.running))

    def discard(self, parcel: Parcel) -> None:
        if self.parcels.filling.pop(parcel, None):
            self._remove(parcel.request)
        self.parcels.release(parcel)

    def drop(self, request: Request) -> None:
        """Lets go of a request, finished or not. Does nothing if that has happened already."""
        if self._remove(request):
            self.parcels.started_or_gone(request)
            request.recipient.released()

    def preempt(self) -> None:
        """Sends the newest running request back to the head of the queue."""
        request, job = self.running.popitem()
        self._retire(job, job.stop())
        self.waiting[request] = job
        self.waiting.move_to_end(request, last=False)
        self.totals.preemptions += 1

    def settle(self, settled: Settled) -> None:
        release(self._unsettled.pop(settled.number))
        for outcome in settled.outcomes:
            if isinstance(outcome, Proposed):
                assert self.drafter
                self.drafter.settle(outcome)
            elif job := self.running.get(outcome.request) or self.waiting.get(outcome.request):
                self._retire(job, job.settle(outcome))
                self.totals.output_tokens += outcome.output_tokens
                self.totals.accepted_tokens += isinstance(outcome, Drawn) and outcome.after_draft
                if not job.sequences:
                    self.drop(outcome.request)
        self._hand_out_parcels()

    def plan(self) -> Plan | None:
        """The next step, if there is work for one and room for it in flight."""
        jobs = self.running.values()
        if self._unsettled:
            full = len(self._unsettled) == self._steps_in_flight
            if full or any(job.undecided for job in jobs) or (self.drafter and self.drafter.waits(jobs)):
                return None
        elif self.drafter and (plan := self.drafter.prepare(jobs, self.planned_steps)):
            self._launch([])
            return plan
        return self._plan_rows()

    def _launch(self, returned: Returned) -> None:
        self._unsettled[self.planned_steps] = returned
        self.planned_steps += 1

    def _plan_rows(self) -> Plan | None:
        while True:
            step = PlanBuilder(self.planned_steps, self._limits, self.cache.pools)
            self._continue_running(step)
            self._start_waiting(step)
            if step.rows:
                self._launch(step.moves.returned)
                self.totals.computed_tokens += step.token_count
                self.totals.drafted_tokens += step.drafted
            elif self._hand_out_parcels() or (not self._unsettled and self.parcels.give_way()):
                continue
            # Blocks that are on their way back may be enough. The oldest request always fits alone.
            preempting = step.starved and not any(self._unsettled.values()) and len(self.running) > 1
            if preempting:
                self.preempt()
            if step.rows:
                return step.finish()
            if not preempting:
                return None

    def _continue_running(self, step: PlanBuilder) -> None:
        wanted = [job.rows_wanted() for job in self.running.values()]
        if newcomers := min(len(self.waiting), self._limits.rows - len(self.running)):
            wanted.append(newcomers)
        for job, rows in zip(self.running.values(), _fair_shares(wanted, self._limits.rows), strict=False):
            job.plan(step, rows)

    def _start_waiting(self, step: PlanBuilder) -> None:
        while self.waiting and step.room and not step.starved and len(self.running) < self._limits.rows:
            request, job = next(iter(self.waiting.items()))
            new = job.cached_tokens is None
            if job.last_step in self._unsettled or not job.start(len(self.running), step.number):
                return
            self.running[request] = self.waiting.pop(request)
            self.parcels.started_or_gone(request)
            if new:
                self.totals.prompt_tokens += len(request.prompt)
                self.totals.cached_tokens += job.cached_tokens or 0
            job.plan(step, 1)

    def _hand_out_parcels(self) -> bool:
        """Those whose blocks no step in flight still writes."""
        if not self.parcels.filling:
            return False
        for job in (done := self.parcels.hand_out(min(self._unsettled, default=self.planned_steps + 1))):
            self._remove(job.request)
        return bool(done)

    def _remove(self, request: Request) -> bool:
        if job := self.running.pop(request, None) or self.waiting.pop(request, None):
            self._retire(job, job.stop())
        return job is not None

    def _retire(self, job: Job, blocks: Returned) -> None:
        """Releases blocks once no step in flight can touch them."""
        if job.last_step in self._unsettled:
            self._unsettled[job.last_step] += blocks
        else:
            release(blocks)


def _fair_shares(wanted: list[int], rows: int) -> list[int]:
    """Narrow requests get all their rows, and wide ones split the rest."""
    if sum(wanted) <= rows:
        return wanted
    shares = wanted.copy()
    for served, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[index] = min(wanted[index], rows // (len(wanted) - served))
        rows -= shares[index]
    return shares
