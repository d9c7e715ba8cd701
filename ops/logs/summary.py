"""Computes rates and latency percentiles of the requests in a log."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime

from .render import Record

_OUTCOMES = ("finished", "aborted", "failed", "rejected")
_EVENTS = {f"request.{outcome}": outcome for outcome in _OUTCOMES}
_TOKENS = ("prompt_tokens", "cached_tokens", "output_tokens")
_LATENCIES = ("queue_ms", "ttft_ms", "total_ms")
PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}


class Summary:
    def __init__(self) -> None:
        self.requests: Counter[str] = Counter()
        self._tokens: Counter[str] = Counter()
        self._latencies = {name: array("d") for name in _LATENCIES}
        self._first, self._last = math.inf, -math.inf
        self._unread = 0

    def add(self, record: Record | str) -> None:
        if isinstance(record, str):
            if record.strip():
                self._unread += 1
        elif outcome := _EVENTS.get(record["event"]):
            try:
                self._add_request(outcome, record)
            except (ValueError, OverflowError):
                self._unread += 1

    def lines(self) -> Iterator[str]:
        seconds = self._last - self._first
        yield f"{self.requests.total():,} requests in {seconds:,.1f} s"
        yield table_row("", "total", "a second")
        for name, total in ({each: self.requests[each] for each in _OUTCOMES} | self._tokens).items():
            yield table_row(name, f"{total:,}", f"{total / seconds:,.2f}" if seconds else "-")
        yield ""
        yield table_row("of the finished", *PERCENTILES)
        for name, values in self._latencies.items():
            if values:
                yield table_row(name, *(f"{value:,.1f}" for value in percentiles(values).values()))
        if self._unread:
            yield f"\nLines left out, as they are not readable events: {self._unread:,}"

    def _add_request(self, outcome: str, record: Record) -> None:
        present = (name for name in _TOKENS + _LATENCIES if record.get(name) is not None)
        numbers = {name: _number(record[name]) for name in present}
        ended = datetime.fromisoformat(record["timestamp"]).timestamp()
        self._first = min(self._first, ended - numbers.get("total_ms", 0) / 1000)
        self._last = max(self._last, ended)
        self.requests[outcome] += 1
        self._tokens.update({name: int(numbers.get(name, 0)) for name in _TOKENS})
        for name in _LATENCIES:
            if outcome == "finished" and name in numbers:
                self._latencies[name].append(numbers[name])


def _number(value: object) -> float:
    if not (isinstance(value, int | float) and 0 <= value < math.inf):
        raise ValueError(value)
    return float(value)


def percentiles(values: Iterable[float]) -> dict[str, float]:
    """Returns the value of the nearest rank for each of `PERCENTILES`."""
    ranked = sorted(values)
    return {name: ranked[math.ceil(len(ranked) * share / 100) - 1] for name, share in PERCENTILES.items()}


def table_row(name: str, *cells: str, width: int = 11) -> str:
    return name.ljust(16) + "".join(f" {cell:>{width}}" for cell in cells)
