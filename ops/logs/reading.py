"""Reads a log's lines, and the events in them."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from .render import Record

_POLL_SECONDS = 0.1


def parse(line: bytes) -> Record | str:
    """Returns the line's event, or its text if it is something else."""
    text = line.decode("utf-8-sig", "backslashreplace").rstrip("\r\n")
    with suppress(ValueError, RecursionError):
        match record := json.loads(text):
            case {"timestamp": str(), "level": str(), "event": str()}:
                return dict(record)
    return text


def read(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from file


def follow(path: Path) -> Iterator[bytes]:
    """Yields whole lines for ever, from whichever file has this path."""
    while True:
        with path.open("rb") as file:
            yield from _until_rotated(file, path)


def _until_rotated(file: BinaryIO, path: Path) -> Iterator[bytes]:
    line, rotated = b"", False
    while not rotated:
        # This is asked before the read, which then gets the old file's last lines.
        rotated = _is_rotated(file, path)
        for piece in file:
            line += piece
            if line.endswith(b"\n"):
                yield line
                line = b""
        time.sleep(_POLL_SECONDS)
    if line:
        yield line


def _is_rotated(file: BinaryIO, path: Path) -> bool:
    try:
        status = path.stat()
    except FileNotFoundError:  # It was moved away. The server makes the next one with its next line.
        return False
    truncated = path.is_file() and status.st_size < file.tell()
    return truncated or not os.path.samestat(status, os.fstat(file.fileno()))
