"""The CPU as a device: one thread is its compute stream, and both sides of a buffer are one memory."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch

from .interface import Buffer, Fence, StreamName
from .thread import start_compute_thread

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class CpuFence(Generic[T]):
    future: Future[T]

    async def wait(self) -> T:
        return self.future.result() if self.future.done() else await asyncio.wrap_future(self.future)

    def value(self) -> T:
        return self.future.result()


class CpuDevice:
    torch_device = torch.device("cpu")

    def __init__(self, torch_threads: int) -> None:
        self._thread = start_compute_thread(torch_threads)
        self._passed: CpuFence[None] = CpuFence(Future())
        self._passed.future.set_result(None)

    def buffer(self, words: int) -> Buffer:
        host = np.zeros(words, np.int32)
        return Buffer(host, torch.from_numpy(host))

    def upload(self, buffer: Buffer, words: int) -> Fence[object]:
        return self._passed

    def compute(self, work: Callable[[], T], *after: Fence[object]) -> Fence[T]:
        return CpuFence(self._thread.submit(work))

    def download(self, buffer: Buffer, words: int, after: Fence[T]) -> Fence[T]:
        return after

    def timestamp(self, stream: StreamName, *after: Fence[object]) -> Future[float]:
        if stream != "copy":
            return self._thread.submit(time.perf_counter)
        now: Future[float] = Future()
        now.set_result(time.perf_counter())
        return now

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
