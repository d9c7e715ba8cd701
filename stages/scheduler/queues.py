"""The jobs and the steps in flight, and the one place where a job's blocks go back."""

from collections import OrderedDict

from ..cache import PendingFrees, release
from ..requests.request import Request
from .job import Job


class RequestQueues:
    def __init__(self) -> None:
        self.waiting: OrderedDict[Request, Job] = OrderedDict()
        self.running: dict[Request, Job] = {}  # The oldest comes first.
        # For each step in flight, the blocks that are released when it settles.
        self.unsettled: dict[int, PendingFrees] = {}
        self.next_step = 0

    @property
    def idle(self) -> bool:
        return not (self.running or self.waiting or self.unsettled)

    @property
    def first_waiting(self) -> Job | None:
        return next(iter(self.waiting.values()), None)

    def find(self, request: Request) -> Job | None:
        return self.running.get(request) or self.waiting.get(request)

    def add(self, job: Job) -> None:
        self.waiting[job.request] = job

    def run(self, job: Job) -> None:
        self.running[job.request] = self.waiting.pop(job.request)

    def preempt(self) -> None:
        """Sends the newest running job back to the head of the queue."""
        request, job = self.running.popitem()
        self.free(job, job.detach())
        self.waiting[request] = job
        self.waiting.move_to_end(request, last=False)

    def remove(self, request: Request) -> bool:
        """Returns False if the request has gone already."""
        if job := self.running.pop(request, None) or self.waiting.pop(request, None):
            self.free(job, job.detach())
        return job is not None

    def launch(self, frees: PendingFrees) -> None:
        self.unsettled[self.next_step] = frees
        self.next_step += 1

    def settle(self, step: int) -> None:
        release(self.unsettled.pop(step))

    def free(self, job: Job, blocks: PendingFrees) -> None:
        """Releases blocks once no step in flight can touch them."""
        if job.last_step in self.unsettled:
            self.unsettled[job.last_step] += blocks
        else:
            release(blocks)
