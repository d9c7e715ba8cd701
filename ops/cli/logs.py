"""The command `headrace logs`."""

import gc
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, NoReturn, get_args

import typer

from ..logs import reading
from ..logs.render import Level, Record, printable, render, wants_colour
from ..logs.summary import Summary

_RANKS = {level: rank for rank, level in enumerate(get_args(Level))}


def logs(
    file: Annotated[Path, typer.Argument(help="A log of JSON lines, or - for standard input.")] = Path("-"),
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Wait for more lines, also across a rotation.")
    ] = False,
    request: Annotated[str | None, typer.Option(metavar="ID", help="Only this request's events.")] = None,
    level: Annotated[
        Level, typer.Option(case_sensitive=False, help="Only events of this level or above.")
    ] = "debug",
    summary: Annotated[bool, typer.Option("--summary", help="Rates and latency percentiles.")] = False,
) -> None:
    """Show a server's log to a person."""
    if follow and summary:
        raise typer.BadParameter("a summary needs an end, and --follow has none", param_hint="--summary")
    gc.enable()

    def wanted(record: Record | str) -> bool:
        if isinstance(record, str):  # It has no level, and may be all that a crash has left.
            return request is None
        return _RANKS.get(record["level"], len(_RANKS)) >= _RANKS[level] and _is_about(record, request)

    read = reading.follow if follow else reading.read
    lines = sys.stdin.buffer if file == Path("-") else read(file)
    try:
        (_summarise if summary else _show)(filter(wanted, map(reading.parse, lines)))
    except BrokenPipeError:
        raise  # The reader has had enough, as `head` does. Typer exits without a word.
    except OSError as error:
        _fail(str(error))


def _is_about(record: Record, request: str | None) -> bool:
    """Whether the record is of this request, or of one prompt in its list, which adds an index."""
    logged = str(record.get("request_id"))
    return request is None or bool(re.fullmatch(rf"{re.escape(request)}(-\d+)?", logged))


def _show(records: Iterable[Record | str]) -> None:
    colour = wants_colour(sys.stdout)
    for record in records:
        print(printable(record) if isinstance(record, str) else render(record, colour), flush=True)


def _summarise(records: Iterable[Record | str]) -> None:
    summary = Summary()
    for record in records:
        summary.add(record)
    if not summary.requests:
        _fail("found no request's event. A summary needs UTF-8 lines of JSON, logged at the level info.")
    print(*summary.lines(), sep="\n")


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise typer.Exit(1)
