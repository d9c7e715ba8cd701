"""A file of requests in OpenAI's batch format. The output file is also the record of what is done."""

import asyncio
import codecs
import fcntl
import os
import sqlite3
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

from pydantic import Field

from ..pipeline import EngineClosed, HeadraceError, InvalidRequest
from .openai.chat import Chat
from .openai.completions import Completion
from .openai.errors import describe
from .openai.fields import Fields
from .openai.models import Served
from .openai.wire import MAX_BODY_BYTES, Json, decode, encode

_EXCHANGES: dict[str, type[Chat | Completion]] = {"/v1/chat/completions": Chat, "/v1/completions": Completion}
_OPENING = b'{"id":"batch_req_'  # Of every output line.


class BatchError(HeadraceError):
    """The files cannot be used."""


class RequestLine(Fields):
    custom_id: str = Field(min_length=1)
    method: Literal["POST"] = "POST"
    url: Literal["/v1/chat/completions", "/v1/completions"]
    body: Json


@dataclass(slots=True)
class Tally:
    total: int
    succeeded: int = 0
    failed: int = 0
    earlier: int = 0  # Answered by an earlier run.
    first_failure: str | None = None

    @property
    def done(self) -> int:
        return self.succeeded + self.failed + self.earlier


class _Names:
    """A set that spills to a temporary file, so that memory does not grow with the batch."""

    def __init__(self) -> None:
        self._store = sqlite3.connect("")
        self._store.execute("CREATE TABLE names (name BLOB PRIMARY KEY) WITHOUT ROWID")

    def add(self, name: str) -> bool:
        """Whether it is new."""
        return self._store.execute("INSERT OR IGNORE INTO names VALUES (?)", [name.encode()]).rowcount == 1

    def close(self) -> None:
        self._store.close()


class Batch:
    """Get one from `Batch.open`, which finds what is wrong with the files before a model is loaded."""

    def __init__(self, source: BinaryIO, output: BinaryIO, answered: _Names, seen: _Names) -> None:
        self._source = source
        self._output = output
        self._answered = answered
        self._seen = seen
        self.tally = Tally(total=sum(1 for _ in _lines(source)))

    @classmethod
    @contextmanager
    def open(cls, source: Path, output: Path) -> Iterator["Batch"]:
        if not source.is_file():
            raise BatchError(f"there is no file {str(source)!r}")
        if output.exists() and (not output.is_file() or output.samefile(source)):
            raise BatchError(f"the output {str(output)!r} has to be a regular file, and not the input")
        with ExitStack() as stack:
            reader, writer = stack.enter_context(source.open("rb")), stack.enter_context(output.open("a+b"))
            try:
                fcntl.flock(writer, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BatchError(f"another batch is writing {str(output)!r}") from None
            answered, seen = (stack.enter_context(closing(_Names())) for _ in range(2))
            _recover(writer, answered)
            yield cls(reader, writer, answered, seen)
            os.fsync(writer.fileno())

    async def run(
        self, served: Served, concurrency: int, progress: Callable[[], None] = lambda: None
    ) -> None:
        """Answers each line that has no answer yet, in the order in which they finish."""
        lines = _lines(self._source)

        async def work() -> None:
            for number, line in lines:
                await self._answer(served, number, line)
                progress()
                await asyncio.sleep(0)  # A run of skipped or bad lines would hold up the engine.

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(min(concurrency, self.tally.total)):
                    tasks.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__

    async def _answer(self, served: Served, number: int, line: bytes) -> None:
        custom_id, outcome = None, None
        try:
            fields = _fields(line)
            custom_id = self._claim(fields.get("custom_id"))
        except InvalidRequest as error:
            outcome = describe(error)
        if not self._answered.add(_key(custom_id, number)):
            self.tally.earlier += 1
            return
        request_id = f"batch_req_{uuid.uuid4().hex}"
        status, body = outcome or await _reply(served, fields, request_id)
        problem = body.get("error")
        answer = {
            "id": request_id,
            "custom_id": custom_id,
            "line": number,
            "response": {"status_code": status, "request_id": request_id, "body": body},
            "error": problem and {"code": problem["code"] or problem["type"], "message": problem["message"]},
        }
        self._output.write(encode(answer) + b"\n")
        self._output.flush()
        self.tally.succeeded += not problem
        self.tally.failed += bool(problem)
        if problem and not self.tally.first_failure:
            self.tally.first_failure = f"line {number:,}: {problem['message']}"

    def _claim(self, custom_id: object) -> str:
        if not (isinstance(custom_id, str) and custom_id):
            raise InvalidRequest("the line needs a custom_id, which is a string", "custom_id")
        if not self._seen.add(custom_id):
            raise InvalidRequest(f"an earlier line has the custom_id {custom_id[:200]!r}", "custom_id")
        return custom_id


async def _reply(served: Served, fields: Json, request_id: str) -> tuple[int, Json]:
    try:
        line = RequestLine.read(fields)
        exchange = _EXCHANGES[line.url](served, line.body)
        if exchange.streamed:
            raise InvalidRequest("a batch cannot stream. Leave stream out.", "stream")
        async with exchange.running(request_id, wait=True):
            return 200, await exchange.whole()
    except EngineClosed:
        raise  # No fault of this line, which the next run has to answer.
    except HeadraceError as error:
        return describe(error)


def _fields(line: bytes) -> Json:
    if len(line) > MAX_BODY_BYTES:
        raise InvalidRequest(f"the line is over the limit of {MAX_BODY_BYTES:,} bytes")
    return decode(line.removeprefix(codecs.BOM_UTF8), "the line")  # Windows begins files so.


def _key(custom_id: str | None, number: int) -> str:
    return f"line {number}" if custom_id is None else f"id {custom_id}"


def _lines(source: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Those that are not blank, with their numbers. One that is too long is cut just past the limit."""
    source.seek(0)
    for number, line in enumerate(iter(lambda: source.readline(MAX_BODY_BYTES + 1), b""), 1):
        rest = line
        while rest and not rest.endswith(b"\n"):
            rest = source.readline(MAX_BODY_BYTES)
        if len(line) > MAX_BODY_BYTES or not line.isspace():
            yield number, line


def _recover(output: BinaryIO, answered: _Names) -> None:
    """Notes the answers of earlier runs, and drops a last line that a killed one left unfinished."""
    output.seek(0)
    whole = 0
    for number, line in enumerate(output, 1):
        if not line.endswith(b"\n") and line[: len(_OPENING)] == _OPENING[: len(line)]:
            output.truncate(whole)
            return
        try:
            answer = decode(line) if line.endswith(b"\n") else {}
            answered.add(_key(answer["custom_id"], answer["line"]))
        except (InvalidRequest, KeyError):
            message = f"line {number:,} of {output.name!r} is not a batch's answer. Name another output."
            raise BatchError(message) from None
        whole += len(line)
