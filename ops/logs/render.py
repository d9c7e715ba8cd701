"""Renders an event for a person. Whatever was logged stays text: it cannot steer the terminal."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any, Literal, TextIO

Level = Literal["debug", "info", "warning", "error", "critical"]
Record = Mapping[str, Any]

_BOLD, _DIM, _RED, _CYAN = "1", "2", "31", "36"
_LEVEL_STYLES = {"debug": _DIM, "info": "32", "warning": "33", "error": _RED, "critical": "1;31"}
_BARE = re.compile(r'[^\s"=]+')


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")


def printable(text: str) -> str:
    """Spells out control codes, line breaks, direction marks and lone surrogates."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each == "\t" else ascii(each)[1:-1] for each in text)


def render(record: Record, colour: bool) -> str:
    """Returns one line, with any traceback indented below it."""

    def paint(text: str, style: str) -> str:
        return f"\x1b[{style}m{printable(text)}\x1b[0m" if colour else printable(text)

    fields = dict(record)
    timestamp, level, event = (str(fields.pop(name)) for name in ("timestamp", "level", "event"))
    traceback = str(fields.pop("exception", None) or "")
    parts = [
        paint(timestamp, _DIM),
        paint(level.ljust(7), _LEVEL_STYLES.get(level, _BOLD)),
        paint(event.strip(), _BOLD),
        *(f"{paint(name, _CYAN)}={printable(_value(value))}" for name, value in fields.items()),
    ]
    return "\n".join([" ".join(parts), *(f"    {paint(line, _RED)}" for line in traceback.splitlines())])


def _value(value: object) -> str:
    if isinstance(value, str) and _BARE.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=repr)
