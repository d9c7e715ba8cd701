"""The scheduler's part in a hand-over: a job that only fills a parcel, and the parcels that hold blocks."""

from ...models.step.limits import BLOCK_TOKENS
from ..cache import CacheManager, PendingFrees
from ..requests.request import Request
from ..requests.transfer import KVTransfer
from ..step.builder import PlanBuilder
from .job import Job, Sequence
from .queues import RequestQueues


class PrefillJob(Job):
    """Computes a prompt up to its parcel's boundary, and on from there only to score it. It draws nothing."""

    def __init__(self, transfer: KVTransfer, cache: CacheManager) -> None:
        super().__init__(transfer.request, cache)
        self.transfer = transfer
        self.sequences = {0: Sequence(0)}
        self.held: PendingFrees = []  # The state at the boundary, which windows and recurrence move past.
        self._boundary = len(transfer.keys) * BLOCK_TOKENS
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

    def stop(self) -> PendingFrees:
        held, self.held = self.held, []
        return held + super().stop()

    def _cut(self, start: int, end: int) -> int:
        return super()._cut(start, min(end, self._boundary if start < self._boundary else self._goal))

    def _hold_at_boundary(self) -> None:
        if self._computed == self._boundary and not self.held:
            self.held = self._tables.hold()


class KVTransfers:
    """Each holds its blocks from when it is ready until it is discarded, or its request has started."""

    def __init__(self, cache: CacheManager, queues: RequestQueues) -> None:
        self._cache = cache
        self._queues = queues
        self._filling: dict[KVTransfer, PrefillJob] = {}
        self._held: dict[KVTransfer, PendingFrees] = {}
        self._awaiting: dict[Request, KVTransfer] = {}  # Published, for requests that have yet to start.

    def fill(self, transfer: KVTransfer) -> None:
        self._filling[transfer] = PrefillJob(transfer, self._cache)
        self._queues.add(self._filling[transfer])

    def hand_out(self) -> bool:
        """Takes the parcels from the jobs whose blocks no step in flight still writes. False for none."""
        if not self._filling:
            return False
        unsettled = min(self._queues.unsettled, default=self._queues.next_step + 1)
        jobs = self._filling.values()
        done = [job for job in jobs if job.held and not job.prompt_left and job.last_step < unsettled]
        for job in done:
            held, job.held = job.held, []
            del self._filling[job.transfer]
            self._hold(job.transfer, held)
            self._queues.remove(job.request)
        return bool(done)

    def reserve(self, transfer: KVTransfer) -> None:
        """A preempted request comes first, so while one waits there is no room."""
        if (first := self._queues.next_in_line) and first.last_step >= 0:
            transfer.ready.set()
            return
        request, others = transfer.request, len(self._queues.running) + len(self._held)
        sequences = 1 if request.config.beam_search else request.config.num_return_sequences
        lengths = [len(request.resume.outputs.get(index, ())) + 1 for index in range(sequences)]
        held = self._cache.reserve(transfer.keys, len(request.prompt), lengths, others)
        transfer.missing = [
            [place for place, block in enumerate(blocks) if not pool.is_published(block)]
            for pool, blocks in held
        ]
        self._hold(transfer, held)

    def publish(self, transfer: KVTransfer, job: Job) -> None:
        """Its blocks are written. They stay held until the job has started."""
        for pool, blocks in self._held[transfer]:
            for block, key in zip(reversed(blocks), reversed(transfer.keys), strict=False):
                pool.publish(block, key)
        self._awaiting[job.request], job.received = transfer, transfer.keys

    def discard(self, transfer: KVTransfer) -> None:
        if self._filling.pop(transfer, None):
            self._queues.remove(transfer.request)
        self._release(transfer)

    def started_or_gone(self, request: Request) -> None:
        if transfer := self._awaiting.pop(request, None):
            self._release(transfer)

    def give_way(self) -> bool:
        """With no step in flight, lets go of the newest waiting request's blocks, so that others can run."""
        if found := bool(self._awaiting and not self._queues.unsettled):
            self._release(self._awaiting.popitem()[1])
        return found

    def _release(self, transfer: KVTransfer) -> None:
        for pool, blocks in self._held.pop(transfer, []):
            if not transfer.request.hashes:
                pool.withdraw(blocks)
            pool.release(blocks)

    def _hold(self, transfer: KVTransfer, held: PendingFrees) -> None:
        self._held[transfer] = held
        transfer.blocks = [blocks for _, blocks in held]
        transfer.ready.set()
