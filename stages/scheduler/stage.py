"""The actor around the scheduler's policy."""

from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from ..messages import Abort, Discard, Drain, Fill, Reserve, Settled, Submit, ToScheduler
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
    drain: Drain | None = None
    with inbox, outbox:
        async for message in inbox:
            queued = [inbox.receive_nowait() for _ in range(inbox.statistics().current_buffer_used)]
            for each in (message, *queued):
                match each:
                    case Submit(request, parcel):
                        scheduler.submit(request, parcel)
                    case Abort(request):
                        scheduler.drop(request)
                    case Settled():
                        scheduler.settle(each)
                    case Fill(parcel):
                        scheduler.parcels.fill(parcel)
                    case Reserve(parcel):
                        scheduler.parcels.reserve(parcel)
                    case Discard(parcel):
                        scheduler.parcels.discard(parcel)
                    case Drain():
                        drain = each
            if drain and scheduler.roster.idle:
                scheduler.cache.forget()
                drain.done.set()
                drain = None
            while True:
                started = meter.now()
                if not (plan := scheduler.plan()):
                    break
                meter.record(started)
                outbox.send_nowait(plan)
