"""A timeline of the stages and the device's streams, as a file that Perfetto and Chrome's viewer open."""

import json
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ...models.devices.interface import Buffer, Device, Fence, StreamName
from ...models.errors import LoadError
from .meter import StageMeter

T = TypeVar("T")


class Trace:
    """Keeps no event: each goes to the file at once, from any thread.

    The format allows the closing bracket to be missing, so a process that is killed leaves a usable trace.
    """

    def __init__(self, path: Path) -> None:
        try:
            self._file = path.open("w", buffering=1)
        except (OSError, ValueError) as error:
            raise LoadError(f"cannot write the trace to {str(path)!r}: {error}") from error
        self._lock = threading.RLock()
        self._origin = time.perf_counter()
        self._lanes: dict[str, int] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        process = {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "headrace"}}
        self._write("[\n" + json.dumps(process))

    def add_lane(self, lane: str) -> None:
        number = self._lanes[lane] = len(self._lanes) + 1
        self._event(lane, ph="M", name="thread_name", args={"name": lane})
        self._event(lane, ph="M", name="thread_sort_index", args={"sort_index": number})

    def meter(self, stage: str) -> StageMeter:
        self.add_lane(stage)
        return StageMeter(partial(self.span, stage, stage))

    def span(self, lane: str, name: str, start: float, end: float) -> None:
        """Times are `time.perf_counter`'s. A lane's spans of one name are numbered from 0."""
        first, last = (round((moment - self._origin) * 1e6) for moment in (start, end))
        with self._lock:
            number = self._counts[lane, name]
            self._counts[lane, name] += 1
            times = {"ts": first, "dur": last - first}
            self._event(lane, ph="X", cat=lane, name=name, **times, args={"number": number})

    def close(self) -> None:
        self._write("\n]\n")
        self._file.close()

    def _event(self, lane: str, **fields: Any) -> None:
        self._write(",\n" + json.dumps({"pid": 1, "tid": self._lanes[lane], **fields}))

    def _write(self, text: str) -> None:
        with self._lock:
            if self._file.closed:
                return
            try:
                self._file.write(text)
            except OSError as error:  # A full disk is no reason to fail requests.
                with suppress(OSError):
                    self._file.close()
                warnings.warn(f"the trace in {self._file.name} ends here: {error}", RuntimeWarning, 1)


class TracedDevice:
    """Puts a timestamp on either side of each piece of a device's work."""

    def __init__(self, device: Device, trace: Trace) -> None:
        self.torch_device = device.torch_device
        self.trace = trace
        self._device = device
        self._last_ends: dict[StreamName, Future[float]] = {}

    def buffer(self, words: int) -> Buffer:
        return self._device.buffer(words)

    def upload(self, buffer: Buffer, words: int) -> Fence[object]:
        return self._timed("copy", "upload", lambda: self._device.upload(buffer, words))

    def compute(self, work: Callable[[], T], *after: Fence[object]) -> Fence[T]:
        name = getattr(work, "__name__", "work")
        return self._timed("compute", name, lambda: self._device.compute(work, *after), *after)

    def download(self, buffer: Buffer, words: int, after: Fence[T]) -> Fence[T]:
        return self._timed("return", "download", lambda: self._device.download(buffer, words, after), after)

    def timestamp(self, stream: StreamName, *after: Fence[object]) -> Future[float]:
        return self._device.timestamp(stream, *after)

    def close(self) -> None:
        wait(self._last_ends.values())
        self._device.close()

    def _timed(
        self, stream: StreamName, name: str, queue: Callable[[], Fence[T]], *after: Fence[object]
    ) -> Fence[T]:
        lane = f"{stream} stream"
        if stream not in self._last_ends:
            self.trace.add_lane(lane)
        start = self.timestamp(stream, *after)
        fence = queue()
        end = self._last_ends[stream] = self.timestamp(stream, fence)

        def write(end: Future[float]) -> None:
            if not (start.exception() or end.exception()):  # The fence reports a device's fault.
                self.trace.span(lane, name, start.result(), end.result())

        end.add_done_callback(write)
        return fence
