"""Draws a benchmark: when each request ran, and how the latencies are spread."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..server.wire import Json
from .report import LATENCIES

_COLOURS = {"waiting": "#c4c9d1", "complete": "#2f6fbd", "short": "#e0a020", "failed": "#cc3333"}


def draw(report: Json, latencies: Mapping[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in report["outcomes"].items())
    rate = f"{report['per_second']['output_tokens']:,.0f} output tokens a second"
    figure.suptitle(f"{report['target']['model']}: {rate}; {counts}", parse_math=False)
    last = len(report["seconds_by_round"]) - 1
    _timeline(figure.add_subplot(1, 2, 1), [each for each in report["requests"] if each["round"] == last])
    _spread(figure.add_subplot(1, 2, 2), latencies)
    figure.savefig(path, dpi=130)


def _timeline(axes: Axes, requests: list[Json]) -> None:
    spans: dict[str, list[tuple[int, float, float]]] = {name: [] for name in _COLOURS}
    for number, each in enumerate(requests):
        first = each["first_token"]
        if first is not None:
            spans["waiting"].append((number, each["sent"], first))
        spans[each["outcome"]].append((number, each["sent"] if first is None else first, each["ended"]))
    thickness = min(max(160 / len(requests), 0.5), 12)
    for name, found in spans.items():
        if found:
            numbers, starts, ends = zip(*found, strict=True)
            axes.hlines(numbers, starts, ends, color=_COLOURS[name], linewidth=thickness, label=name)
            if name == "failed":  # A refusal is too quick to leave a line.
                axes.plot(ends, numbers, "x", color=_COLOURS[name])
    axes.set(title="The last round", xlabel="seconds", ylabel="request")
    axes.locator_params(axis="y", integer=True, min_n_ticks=1)
    axes.invert_yaxis()
    axes.legend()


def _spread(axes: Axes, latencies: Mapping[str, list[float]]) -> None:
    axes.set(title="Latencies", xlabel="milliseconds", ylabel="share that took no longer")
    if measured := {name: values for name, values in latencies.items() if values}:
        for name, values in measured.items():
            axes.ecdf(values, label=LATENCIES[name])
        axes.set_xscale("log")
        axes.grid(alpha=0.3)
        axes.legend()
