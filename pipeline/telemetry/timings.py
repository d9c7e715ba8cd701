"""Timings count how requests have ended and how long they took. They are read only on demand."""

import time
from bisect import bisect_left
from typing import Literal, get_args

from .reports import Histogram

Outcome = Literal["finished", "aborted", "failed"]

# These are seconds. One scale serves a GPU's step and a long answer on a CPU.
_BOUNDS = tuple(round(digits * 10.0**power, 4) for power in range(-3, 3) for digits in (1, 1.5, 2, 3, 5, 7.5))


class Latency:
    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS) + 1)
        self._seconds = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(_BOUNDS, seconds)] += 1
        self._seconds += seconds

    def histogram(self) -> Histogram:
        return Histogram(bounds=_BOUNDS, counts=tuple(self._counts), seconds=self._seconds)


class Timings:
    def __init__(self) -> None:
        self.outcomes: dict[str, int] = dict.fromkeys(get_args(Outcome), 0)
        self.latencies = {name: Latency() for name in ("queue", "first_token", "between_tokens", "total")}


class Stopwatch:
    """One request's times, in seconds from its arrival. Each is None until it has come."""

    def __init__(self, timings: Timings, *, streams: bool) -> None:
        self.queue: float | None = None
        self.first_token: float | None = None
        self.total: float | None = None
        self._latencies = timings.latencies
        self._streams = streams  # Otherwise all tokens come at the end, and their gaps mean nothing.
        self._arrived = time.perf_counter()
        self._latest: dict[int, float] = {}  # When each sequence got its last token.

    def started(self) -> None:
        self.queue = time.perf_counter() - self._arrived
        self._latencies["queue"].add(self.queue)

    def token(self, sequence: int) -> None:
        now = time.perf_counter()
        if (before := self._latest.get(sequence)) is not None:
            self._latencies["between_tokens"].add(now - before)
        elif self.first_token is None:
            self.first_token = now - self._arrived
            self._latencies["first_token"].add(self.first_token)
        if self._streams:
            self._latest[sequence] = now

    def stop(self) -> float:
        """The first call counts, so a caller that is slow to read does not lengthen its request."""
        if self.total is None:
            self.total = time.perf_counter() - self._arrived
        return self.total
