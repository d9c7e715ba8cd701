"""Who runs in the next step: first in, first out, and the newest gives way when blocks run out."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from ...models.groups import Group
from ...models.limits import StepLimits
from ..messages import Settled
from ..plan import Plan
from ..request import Request
from .beams import BeamJob
from .cache import Cache, Returned, release
from .draft import PlanDraft
from .job import Job
from .turns import TurnJob


@dataclass(slots=True)
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(self, limits: StepLimits, groups: Sequence[Group], steps_in_flight: int) -> None:
        self.cache = Cache(groups, limits.tokens)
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

    def submit(self, request: Request) -> None:
        kind = BeamJob if request.config.beam_search else TurnJob if request.in_turn else Job
        self.waiting[request] = kind(request, self.cache)

    def drop(self, request: Request) -> None:
        """Lets go of a request, finished or not. Does nothing if that has happened already."""
        if job := self.running.pop(request, None) or self.waiting.pop(request, None):
            self._retire(job, job.stop())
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
            if job := self.running.get(outcome.request) or self.waiting.get(outcome.request):
                self._retire(job, job.settle(outcome))
                self.totals.output_tokens += outcome.output_tokens
                if not job.sequences:
                    self.drop(outcome.request)

    def plan(self) -> Plan | None:
        """The next step, if there is work for one and room for it in flight."""
        if self._unsettled and any(job.undecided for job in self.running.values()):
            return None
        while len(self._unsettled) < self._steps_in_flight:
            draft = PlanDraft(self.planned_steps, self._limits, self.cache.pools)
            self._continue_running(draft)
            self._start_waiting(draft)
            if draft.rows:
                self._unsettled[draft.number] = draft.moves.returned
                self.planned_steps += 1
                self.totals.computed_tokens += draft.token_count
            # Blocks that are on their way back may be enough. The oldest request always fits alone.
            preempting = draft.starved and not any(self._unsettled.values()) and len(self.running) > 1
            if preempting:
                self.preempt()
            if draft.rows:
                return draft.finish()
            if not preempting:
                break
        return None

    def _continue_running(self, draft: PlanDraft) -> None:
        wanted = [job.rows_wanted() for job in self.running.values()]
        if newcomers := min(len(self.waiting), self._limits.rows - len(self.running)):
            wanted.append(newcomers)
        for job, rows in zip(self.running.values(), _fair_shares(wanted, self._limits.rows), strict=False):
            job.plan(draft, rows)

    def _start_waiting(self, draft: PlanDraft) -> None:
        while self.waiting and draft.room and not draft.starved and len(self.running) < self._limits.rows:
            request, job = next(iter(self.waiting.items()))
            new = job.cached_tokens is None
            if job.last_step in self._unsettled or not job.start(len(self.running), draft.number):
                return
            self.running[request] = self.waiting.pop(request)
            if new:
                self.totals.prompt_tokens += len(request.prompt)
                self.totals.cached_tokens += job.cached_tokens or 0
            job.plan(draft, 1)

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
