"""A CUDA GPU as a device: three streams, ordered by events.

One thread makes every launch, in the order of the calls. An event is therefore recorded before anything is
told to wait for it, which matters: CUDA does not wait for an event that has not been recorded yet.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar, cast, get_args

import torch
from torch.cuda import Event

from .driver import CudaDriver
from .interface import Buffer, Fence, StreamName
from .thread import start_compute_thread

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class CudaFence(Generic[T]):
    result: Future[T]  # It is set when the work's Python ends, long before its kernels do.
    event: Future[Event]  # It is recorded behind those kernels.
    synchronize: Callable[[Event], None]
    waiter: ThreadPoolExecutor

    async def wait(self) -> T:
        await asyncio.wrap_future(self.waiter.submit(lambda: self.synchronize(self.event.result())))
        return self.value()

    def value(self) -> T:
        return self.result.result(timeout=0)


class CudaDevice:
    def __init__(self, driver: CudaDriver, torch_threads: int) -> None:
        self.torch_device = driver.torch_device
        self.driver = driver
        self._clock = _Clock(driver)
        self._launcher = start_compute_thread(torch_threads)
        self._waiter = ThreadPoolExecutor(1, thread_name_prefix="headrace-events")
        # Timing has its own thread: on the waiter, the end of step N+1 would hold up the samples of step N.
        self._timer = ThreadPoolExecutor(1, thread_name_prefix="headrace-clock")

    def buffer(self, words: int) -> Buffer:
        return self.driver.buffer(words)

    def upload(self, buffer: Buffer, words: int) -> Fence[object]:
        def copy() -> None:
            buffer.device[:words].copy_(torch.from_numpy(buffer.host[:words]), non_blocking=True)

        return self._queue("copy", copy, ())

    def compute(self, work: Callable[[], T], *after: Fence[object]) -> Fence[T]:
        return self._queue("compute", work, after)

    def download(self, buffer: Buffer, words: int, after: Fence[T]) -> Fence[T]:
        def copy() -> T:
            torch.from_numpy(buffer.host[:words]).copy_(buffer.device[:words], non_blocking=True)
            return after.value()

        return self._queue("return", copy, [after])

    def timestamp(self, stream: StreamName, *after: Fence[object]) -> Future[float]:
        event = self._queue(stream, lambda: None, after, timed=True).event
        return self._timer.submit(lambda: self._clock.time_of(event.result()))

    def close(self) -> None:
        self._launcher.shutdown(cancel_futures=True)
        self._waiter.shutdown()
        self._timer.shutdown()
        # Kernels and copies that are under way still use memory that is about to be freed.
        for stream in get_args(StreamName):
            self.driver.synchronize(self.driver.record(stream))

    def _queue(
        self, stream: StreamName, work: Callable[[], T], after: Sequence[Fence[object]], timed: bool = False
    ) -> CudaFence[T]:
        result: Future[T] = Future()
        earlier = cast(Sequence[CudaFence[object]], after)

        def run() -> None:
            try:
                for fence in earlier:
                    fence.value()  # Nothing runs on the output of work that failed.
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        def launch() -> Event:
            for fence in earlier:
                self.driver.wait(stream, fence.event.result())
            self.driver.launch(stream, run)
            return self.driver.record(stream, timed=timed)

        return CudaFence(result, self._launcher.submit(launch), self.driver.synchronize, self._waiter)


class _Clock:
    """Puts timed events on the scale of `time.perf_counter`."""

    def __init__(self, driver: CudaDriver) -> None:
        self._driver = driver
        self._anchor = driver.record("copy", timed=True)
        driver.synchronize(self._anchor)
        self._anchor_time = time.perf_counter()

    def time_of(self, event: Event) -> float:
        self._driver.synchronize(event)
        seconds = self._driver.seconds_between(self._anchor, event)
        moment = self._anchor_time + seconds
        if seconds > 1:  # CUDA gives intervals in float32, so only short ones are exact to a microsecond.
            self._anchor, self._anchor_time = event, moment
        return moment
