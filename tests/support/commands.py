"""The `headrace` command as a process of its own: piped, on a terminal, or serving on loopback.

A process takes seconds to start, so share one between tests where possible.
"""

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
def started(*arguments, **options):
    """Kills the process at the end of the block."""
    with subprocess.Popen([HEADRACE, *map(str, arguments)], **options) as process:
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


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    url: str


@contextmanager
def serving(model, *flags):
    """`headrace serve` on a free loopback port. It has to stop on Ctrl-C and to have logged no traceback."""
    with started("serve", model, "--port", 0, *flags, stderr=subprocess.PIPE) as process:
        url = read_until(process, process.stderr.fileno(), r"Listening on (\S+)\n")[1]
        log = []
        reader = threading.Thread(target=lambda: log.append(process.stderr.read().decode()))
        reader.start()
        try:
            yield Server(process, url)
            process.send_signal(signal.SIGINT)
            process.wait(PATIENCE)
        finally:
            process.kill()
            reader.join()
        assert process.returncode == -signal.SIGINT
        assert "Traceback" not in log[0], log[0]
