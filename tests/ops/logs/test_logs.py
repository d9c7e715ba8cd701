"""The log as it is written, and `headrace logs`."""

import json
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from headrace.ops.cli.app import app
from headrace.ops.logs.reading import follow
from support.commands import PATIENCE, on_terminal

STEERING = "\x1b[2J\x1b]0;title\x07\x9b31m\r\n\u202e\ud800"

WRITER = """
import logging, pathlib, sys, threading, warnings
import structlog
from headrace.ops.logs.setup import configure_logging

path = pathlib.Path(sys.argv[1])
configure_logging(file=path)
log = structlog.get_logger("headrace")
log.info("moved")
path.rename(path.with_suffix(".1"))
log.info("truncated")
path.with_suffix(".2").write_bytes(path.read_bytes())
path.write_bytes(b"")
log.debug("hidden")
logging.getLogger("httpx").info("hidden")
for name in ("uvicorn.error", "transformers.models", "huggingface_hub.utils"):
    logging.getLogger(name).warning("two\\nlines of %s", name)
warnings.warn("a warning")
thread = threading.Thread(target=lambda: {}["in a thread"])
thread.start()
thread.join()
{}["at the top"]
"""


def line(event="request.finished", level="info", second=0, **fields):
    timestamp = f"2026-01-01T00:{second // 60:02}:{second % 60:02}Z"
    return json.dumps({"timestamp": timestamp, "level": level, "event": event} | fields) + "\n"


def logs(*arguments, stdin=""):
    return CliRunner().invoke(app, ["logs", *map(str, arguments)], input=stdin)


def test_all_that_a_process_says_is_json_in_a_file_that_may_be_rotated(tmp_path):
    path = tmp_path / "log"
    done = subprocess.run([sys.executable, "-c", WRITER, path], capture_output=True, timeout=PATIENCE)
    assert (done.stdout, done.stderr) == (b"", b"")
    assert [json.loads(path.with_suffix(n).read_text())["event"] for n in (".1", ".2")] == [
        "moved",
        "truncated",
    ]
    *libraries, warning, thread, top = map(json.loads, path.read_text().splitlines())
    assert [each["event"] == f"two\nlines of {each['logger']}" for each in libraries] == [True] * 3
    assert (warning["level"], "a warning" in warning["event"]) == ("warning", True)
    assert re.fullmatch(r"(?s)Traceback.*KeyError: 'in a thread'", thread["exception"])
    assert re.fullmatch(r"(?s)Traceback.*KeyError: 'at the top'", top["exception"])


def test_events_are_rendered_and_other_lines_pass_through(tmp_path):
    text = line("request.failed", "error", error="no room", ttft_ms=None, exception="Traceback\n  here")
    text += 'Segmentation fault\n[1, 2]\n{"event": "half\n' + "[" * 100_000 + "\n"
    (path := tmp_path / "log").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    expected = '2026-01-01T00:00:00Z error   request.failed error="no room" ttft_ms=null\n'
    expected += "    Traceback\n      here\n"
    assert logs(path).stdout == logs(stdin=text).stdout == expected + text.partition("\n")[2]


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        (["--request", "a"], ["one", "two"]),
        (["--level", "WARNING"], ["two", "three", "crash"]),
        (["--request", "a", "--level", "error"], ["two"]),
    ],
)
def test_filters(flags, shown):
    text = line("one", request_id="a") + line("two", "error", request_id="a-1")
    text += line("three", "warning", request_id="ab") + line("four") + "crash\n"
    assert re.findall("one|two|three|four|crash", logs("-", *flags, stdin=text).stdout) == shown


def test_logged_text_cannot_steer_a_terminal(tmp_path):
    fields = dict.fromkeys(("timestamp", "level", "event", "exception", STEERING), STEERING)
    text = json.dumps(fields | {"nested": {STEERING: [STEERING]}}).encode() + b"\n\x1b[2J\xff\x9b\rraw\nend\n"
    (path := tmp_path / "log").write_bytes(text)
    with on_terminal("logs", path, "--follow") as terminal:
        shown = terminal.expect(r"(?s).*\nend")[0]
    assert shown.count(r"\x1b[2J") + shown.count(r"\u001b[2J") == text.count(b"[2J")
    assert re.sub(r"\x1b\[[0-9;]+m|\r\n", "", shown).isprintable()
    assert "\x1b[1m" in shown


def test_following_gives_each_whole_line_once_across_rotations(tmp_path):
    (path := tmp_path / "log").write_bytes(b"one\ntw")
    lines = follow(path)
    assert next(lines) == b"one\n"
    with path.open("ab", buffering=0) as old:
        old.write(b"o\n")
        assert next(lines) == b"two\n"
        path.rename(tmp_path / "log.1")
        old.write(b"three\n")
    path.write_bytes(b"four, the longest\n")
    assert [next(lines), next(lines)] == [b"three\n", b"four, the longest\n"]
    path.write_bytes(b"five\n")
    assert next(lines) == b"five\n"
    lines.close()


def test_a_summary_has_the_rates_and_percentiles():
    tokens = {"prompt_tokens": 10, "cached_tokens": 4, "output_tokens": 3}
    text = "".join(line(second=n, queue_ms=1, ttft_ms=n, total_ms=1000, **tokens) for n in range(100, 0, -1))
    text += line("request.aborted", second=9, ttft_ms=None, total_ms=9000, output_tokens=100)
    text += line("request.rejected") + line("engine.stats", second=999) + line(total_ms="soon") + "crash\n"
    output = logs("--summary", stdin=text).stdout
    rows = {row[0]: row[1:] for row in map(str.split, output.splitlines()) if row}
    assert output.startswith("102 requests in 100.0 s\n")
    assert (rows["finished"], rows["aborted"]) == (["100", "1.00"], ["1", "0.01"])
    assert rows["output_tokens"] == ["400", "4.00"]
    assert rows["ttft_ms"] == ["50.0", "90.0", "95.0", "99.0", "100.0"]
    assert rows["total_ms"][-1] == "1,000.0"
    assert rows["Lines"][-1] == "2"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["absent.log"], "absent.log"), (["--summary"], "no request"), (["--summary", "-f"], "follow")],
)
def test_what_cannot_be_shown_is_an_error(arguments, cause):
    done = logs(*arguments, stdin="not a log\n")
    assert done.exit_code
    assert cause in done.stderr
