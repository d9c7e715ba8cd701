"""The actor around the scheduler's policy."""

from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from ..messages import Abort, Settled, Submit, ToScheduler
from ..meter import Meter
from ..plan import Plan
from .policy import Scheduler


async def run_scheduler(
    scheduler: Scheduler,
    inbox: MemoryObjectReceiveStream[ToScheduler],
    outbox: MemoryObjectSendStream[Plan],
    meter: Meter,
) -> None:
    """The outbox has room for every step in flight, so a settle message never waits behind a send."""
    with inbox, outbox:
        async for message in inbox:
            _handle(scheduler, message)
            for _ in range(inbox.statistics().current_buffer_used):
                _handle(scheduler, inbox.receive_nowait())
            while True:
                started = meter.now()
                if not (plan := scheduler.plan()):
                    break
                meter.record(started)
                outbox.send_nowait(plan)


def _handle(scheduler: Scheduler, message: ToScheduler) -> None:
    match message:
        case Submit(request):
            scheduler.submit(request)
        case Abort(request):
            scheduler.drop(request)
        case Settled():
            scheduler.settle(message)
