"""The `headrace` command as a process of its own: piped, on a terminal, or serving on loopback.

A process takes seconds to start, so share one between tests where possible.
"""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

HEADRACE = Path(sys.executable).with_name("headrace")
PATIENCE = 120  # Seconds, after which a process counts as hung.


def run(*arguments, stdin=""):
    command = [HEADRACE, *map(str, arguments)]
    done = subprocess.run(command, input=stdin.encode(), capture_output=True, timeout=PATIENCE)
    # Decoded here, since text mode would rewrite a model's carriage returns.
    return subprocess.CompletedProcess(command, done.returncode, done.stdout.decode(), done.stderr.decode())


@contextmanager
def started(*arguments, program=(HEADRACE,), **options):
    """Kills the process at the end of the block."""
    with subprocess.Popen([*program, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, descriptor, pattern):
    """A match on what the process writes next. Kills a process that hangs, which fails the test."""
    watchdog = threading.Timer(PATIENCE, process.kill)
    watchdog.start()
    seen = b""
    try:
        while not (match := re.search(pattern, seen.decode(errors="replace"))):
            byte = os.read(descriptor, 1)
            assert byte, f"the process ended without {pattern!r}: {seen!r}"
            seen += byte
    finally:
        watchdog.cancel()
    return match


@dataclass(frozen=True)
class Terminal:
    process: subprocess.Popen
    descriptor: int

    def type(self, text):
        os.write(self.descriptor, text.encode())

    def expect(self, pattern):
        return read_until(self.process, self.descriptor, pattern)

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)


@contextmanager
def on_terminal(*arguments):
    ours, theirs = pty.openpty()
    ends = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with os.fdopen(ours, "rb"), started(*arguments, env=os.environ | {"TERM": "xterm"}, **ends) as process:
        os.close(theirs)
        yield Terminal(process, ours)


class Server:
    """A running `headrace serve`, and the lines of its standard error so far."""

    def __init__(self, process):
        self.process = process
        self.lines = []
        self._ended = False
        self._grown = threading.Condition()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    @property
    def url(self):
        return self.wait_for("server.listening")["url"]

    def events(self, event=None, **fields):
        """Fails if any line is not JSON."""
        wanted = fields | ({"event": event} if event else {})
        return [each for each in map(json.loads, list(self.lines)) if wanted.items() <= each.items()]

    def wait_for(self, event=None, *, after=0, **fields):
        """The first such event, not counting the first `after` of them."""
        with self._grown:
            self._grown.wait_for(lambda: self._ended or self.events(event, **fields)[after:], PATIENCE)
        found = self.events(event, **fields)[after:]
        assert found, f"no {event} with {fields} in {self.lines[-20:]}"
        return found[0]

    def wait(self):
        """The exit status, once the whole log is read."""
        self.process.wait(PATIENCE)
        self._reader.join()
        return self.process.returncode

    def _read(self):
        for line in self.process.stderr:
            with self._grown:
                self.lines.append(line)
                self._grown.notify_all()
        with self._grown:
            self._ended = True
            self._grown.notify_all()


@contextmanager
def launched(*arguments, **options):
    """`headrace serve`, without waiting for it. Kills it at the end of the block."""
    with started("serve", *arguments, stderr=subprocess.PIPE, **options) as process:
        server = Server(process)
        try:
            yield server
        finally:
            process.kill()
            server.wait()


@contextmanager
def serving(model, *flags):
    """A ready server on a free loopback port. It has to stop on Ctrl-C and to have logged no traceback."""
    with launched(model, "--port", 0, *flags) as server:
        server.wait_for("server.ready")
        yield server
        server.process.send_signal(signal.SIGINT)
        assert server.wait() == 0
        assert [each["exception"] for each in server.events() if "exception" in each] == []
