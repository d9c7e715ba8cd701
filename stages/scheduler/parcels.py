"""The scheduler's part in a hand-over: a job that only fills a parcel, and the parcels that hold blocks."""

from ...models.limits import BLOCK_TOKENS
from ..parcel import Parcel
from ..request import Request
from .builder import PlanBuilder
from .cache import Cache, Returned
from .job import Job, Sequence
from .roster import Roster


class PrefillJob(Job):
    """Computes a prompt up to its parcel's boundary, and on from there only to score it. It draws nothing."""

    def __init__(self, parcel: Parcel, cache: Cache) -> None:
        super().__init__(parcel.request, cache)
        self.parcel = parcel
        self.sequences = {0: Sequence(0)}
        self.held: Returned = []  # The state at the boundary, which windows and recurrent layers move past.
        self._boundary = len(parcel.keys) * BLOCK_TOKENS
        self._goal = len(self.request.prompt) - 1 if self.request.config.prompt_logprobs else self._boundary

    @property
    def prompt_left(self) -> int:
        return self._goal - self._computed

    def start(self, running: int, number: int) -> bool:
        if started := super().start(running, number):
            self.last_step = number  # The blocks that it found may be written as late as in this step.
            self._hold_at_boundary()
        return started

    def plan(self, step: PlanBuilder, rows: int) -> None:
        super().plan(step, rows)
        self._hold_at_boundary()

    def stop(self) -> Returned:
        held, self.held = self.held, []
        return held + super().stop()

    def _cut(self, start: int, end: int) -> int:
        return super()._cut(start, min(end, self._boundary if start < self._boundary else self._goal))

    def _hold_at_boundary(self) -> None:
        if self._computed == self._boundary and not self.held:
            self.held = self._tables.hold()


class Parcels:
    """Each holds its blocks from when it is ready until it is discarded, or its request has started."""

    def __init__(self, cache: Cache, roster: Roster) -> None:
        self._cache = cache
        self._roster = roster
        self._filling: dict[Parcel, PrefillJob] = {}
        self._held: dict[Parcel, Returned] = {}
        self._awaiting: dict[Request, Parcel] = {}  # Published, for requests that have yet to start.

    def fill(self, parcel: Parcel) -> None:
        self._filling[parcel] = PrefillJob(parcel, self._cache)
        self._roster.add(self._filling[parcel])

    def hand_out(self) -> bool:
        """Takes the parcels from the jobs whose blocks no step in flight still writes. False for none."""
        if not self._filling:
            return False
        unsettled = min(self._roster.unsettled, default=self._roster.next_step + 1)
        jobs = self._filling.values()
        done = [job for job in jobs if job.held and not job.prompt_left and job.last_step < unsettled]
        for job in done:
            held, job.held = job.held, []
            del self._filling[job.parcel]
            self._hold(job.parcel, held)
            self._roster.remove(job.request)
        return bool(done)

    def reserve(self, parcel: Parcel) -> None:
        """A preempted request comes first, so while one waits there is no room."""
        if (first := self._roster.next_in_line) and first.last_step >= 0:
            parcel.ready.set()
            return
        request, others = parcel.request, len(self._roster.running) + len(self._held)
        sequences = 1 if request.config.beam_search else request.config.num_return_sequences
        lengths = [len(request.past.outputs.get(index, ())) + 1 for index in range(sequences)]
        held = self._cache.reserve(parcel.keys, len(request.prompt), lengths, others)
        parcel.missing = [
            [place for place, block in enumerate(blocks) if not pool.is_published(block)]
            for pool, blocks in held
        ]
        self._hold(parcel, held)

    def publish(self, parcel: Parcel, job: Job) -> None:
        """Its blocks are written. They stay held until the job has started."""
        for pool, blocks in self._held[parcel]:
            for block, key in zip(reversed(blocks), reversed(parcel.keys), strict=False):
                pool.publish(block, key)
        self._awaiting[job.request], job.received = parcel, parcel.keys

    def discard(self, parcel: Parcel) -> None:
        if self._filling.pop(parcel, None):
            self._roster.remove(parcel.request)
        self._release(parcel)

    def started_or_gone(self, request: Request) -> None:
        if parcel := self._awaiting.pop(request, None):
            self._release(parcel)

    def give_way(self) -> bool:
        """With no step in flight, lets go of the newest waiting request's blocks, so that others can run."""
        if found := bool(self._awaiting and not self._roster.unsettled):
            self._release(self._awaiting.popitem()[1])
        return found

    def _release(self, parcel: Parcel) -> None:
        for pool, blocks in self._held.pop(parcel, []):
            if not parcel.request.keys:
                pool.withdraw(blocks)
            pool.release(blocks)

    def _hold(self, parcel: Parcel, held: Returned) -> None:
        self._held[parcel] = held
        parcel.blocks = [blocks for _, blocks in held]
        parcel.ready.set()
