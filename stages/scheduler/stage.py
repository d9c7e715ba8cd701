"""The actor around the scheduler's policy."""

from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from ..messages import Abort, Discard, Drain, Prefill, Reserve, Settled, Submit, ToScheduler
from ..step.meter import StageMeter
from ..step.plan import Plan
from .policy import Scheduler


async def run_scheduler(
    scheduler: Scheduler,
    inbox: MemoryObjectReceiveStream[ToScheduler],
    outbox: MemoryObjectSendStream[Plan],
    meter: StageMeter,
) -> None:
    """The outbox has room for every step in flight, so a settle message never waits behind a send."""
    drain: Drain | None = None
    with inbox, outbox:
        async for message in inbox:
            queued = [inbox.receive_nowait() for _ in range(inbox.statistics().current_buffer_used)]
            for each in (message, *queued):
                match each:
                    case Submit(request, transfer):
                        scheduler.submit(request, transfer)
                    case Abort(request):
                        scheduler.drop(request)
                    case Settled():
                        scheduler.settle(each)
                    case Prefill(transfer):
                        scheduler.transfers.fill(transfer)
                    case Reserve(transfer):
                        scheduler.transfers.reserve(transfer)
                    case Discard(transfer):
                        scheduler.transfers.discard(transfer)
                    case Drain():
                        drain = each
            if drain and scheduler.queues.idle:
                scheduler.cache.forget()
                drain.done.set()
                drain = None
            while True:
                started = meter.now()
                if not (plan := scheduler.plan()):
                    break
                meter.record(started)
                outbox.send_nowait(plan)
