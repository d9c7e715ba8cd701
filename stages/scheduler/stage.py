"""The scheduler's task takes every message that has come, and then plans all that it can."""

from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from ..messages import Abort, Command, Drain, Settled, Submit, Transfer
from ..step.meter import StageMeter
from ..step.plan import Plan
from .scheduler import Scheduler


async def run_scheduler(
    scheduler: Scheduler,
    inbox: MemoryObjectReceiveStream[Command | Settled],
    outbox: MemoryObjectSendStream[Plan],
    meter: StageMeter,
) -> None:
    """Runs until the inbox closes. The outbox has room for every step in flight, so no send waits."""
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
                    case Transfer("prefill", transfer):
                        scheduler.prefill(transfer)
                    case Transfer("reserve", transfer):
                        scheduler.reserve(transfer)
                    case Transfer("discard", transfer):
                        scheduler.transfers.discard(transfer)
                    case Drain():
                        drain = each
            if drain and scheduler.queues.idle:
                scheduler.cache.reset_prefix_cache()
                drain.done.set()
                drain = None
            while True:
                started = meter.now()
                if not (plan := scheduler.plan()):
                    break
                meter.record(started)
                outbox.send_nowait(plan)
