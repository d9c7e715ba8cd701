"""A benchmark's figures, as JSON and as lines for a person."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from typing import get_args

from ..logs.render import printable
from ..logs.summary import PERCENTILES, percentiles, table_row
from ..server.wire import Json
from . import limit
from .costs import Costs
from .driver import Outcome, Reply, Round
from .load import Load
from .machine import Machine

LATENCIES = {
    "first_token": "first token",
    "between_tokens": "between tokens",
    "mean_per_token": "mean per token",
    "whole_request": "whole request",
}
_COUNTS = ("prompt_tokens", "cached_tokens", "output_tokens")
_SHOWN_ERRORS = 5
_row = partial(table_row, width=10)


def summarise(target: Json, load: Load, rounds: Sequence[Round]) -> Json:
    """A failed request's time counts, and nothing else of it does."""
    replies = [reply for each in rounds for reply in each.replies]
    answered = [reply for reply in replies if not reply.error]
    totals = {"requests": len(answered)}
    totals |= {name: sum(getattr(reply, name) for reply in answered) for name in _COUNTS}
    seconds = [each.seconds for each in rounds]
    samples = latencies(load, rounds)
    outcomes = Counter(reply.outcome for reply in replies)
    return {
        "target": target,
        "load": asdict(load),
        "seconds": statistics.median(seconds),
        "seconds_by_round": seconds,
        "outcomes": {outcome: outcomes[outcome] for outcome in get_args(Outcome)},
        "errors": dict(Counter(reply.error for reply in replies if reply.error).most_common()),
        "totals": totals,
        "per_second": {name: total / sum(seconds) for name, total in totals.items()},
        "latency_ms": {name: percentiles(values) if values else None for name, values in samples.items()},
        "limit": None,
        "requests": [
            _record(number, each.started, reply)
            for number, each in enumerate(rounds)
            for reply in each.replies
        ],
    }


def limit_reached(load: Load, rounds: Sequence[Round], costs: Costs, machine: Machine) -> Json:
    """Compares the work that was done with the limit. Failed requests are left out of that work."""
    answered = ([reply for reply in each.replies if not reply.error] for each in rounds)
    ideal = [limit.seconds(limit.ideal_steps(load, replies, costs), machine) for replies in answered]
    share = statistics.median(least / each.seconds for least, each in zip(ideal, rounds, strict=True))
    return asdict(machine) | {"seconds": statistics.median(ideal), "share": share}


def latencies(load: Load, rounds: Sequence[Round]) -> dict[str, list[float]]:
    """Returns the samples of each latency, in milliseconds."""
    found: dict[str, list[float]] = {name: [] for name in LATENCIES}
    for reply in (reply for each in rounds for reply in each.replies if not reply.error):
        found["whole_request"].append(reply.ended - reply.sent)
        first = reply.first
        if first is None:
            continue
        found["first_token"].append(first - reply.sent)
        found["between_tokens"] += [b - a for times in reply.chunks.values() for a, b in pairwise(times)]
        later = reply.output_tokens / load.sequences - 1
        if later > 0:
            found["mean_per_token"].append((reply.ended - first) / later)
    return {name: [1000 * value for value in values] for name, values in found.items()}


def lines(report: Json) -> Iterator[str]:
    outcomes, seconds = report["outcomes"], report["seconds_by_round"]
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items())
    yield f"Requests: {counts}"
    errors = list(report["errors"].items())
    yield from (f"  {count:,} failed: {printable(error)}" for error, count in errors[:_SHOWN_ERRORS])
    if rest := errors[_SHOWN_ERRORS:]:
        yield f"  {sum(count for _, count in rest):,} failed in other ways, which --json lists"
    spread = f", the median of {len(seconds)} rounds from {min(seconds):,.2f} to {max(seconds):,.2f} s"
    yield f"{report['seconds']:,.2f} s" + (spread if len(seconds) > 1 else "")
    yield ""
    yield _row("", "total", "a second")
    for name, total in report["totals"].items():
        yield _row(name.replace("_", " "), f"{total:,}", f"{report['per_second'][name]:,.1f}")
    if measured := {name: found for name, found in report["latency_ms"].items() if found}:
        yield ""
        yield _row("milliseconds", *PERCENTILES)
        for name, found in measured.items():
            yield _row(LATENCIES[name], *(f"{value:,.1f}" for value in found.values()))
    if reached := report["limit"]:
        operations, reads = reached["operations_per_second"] / 1e9, reached["bytes_per_second"] / 1e9
        yield ""
        yield f"The machine multiplies at {operations:,.0f} GFLOP/s and reads {reads:,.1f} GB/s."
        yield f"That allows {reached['seconds']:,.2f} s. The run reached {reached['share']:.0%} of the limit."


def _record(number: int, started: float, reply: Reply) -> Json:
    times = {"sent": reply.sent, "first_token": reply.first, "ended": reply.ended}
    return (
        {"round": number, "outcome": reply.outcome, "error": reply.error}
        | {name: getattr(reply, name) for name in (*_COUNTS, "wanted_tokens")}
        | {name: None if time is None else time - started for name, time in times.items()}
    )
