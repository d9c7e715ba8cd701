"""Compiles each grammar in a process of its own first, to show that this is safe.

llguidance recurses along a chain of rules or references until the stack overflows, and cannot be interrupted.
That process runs this file, which therefore imports nothing of Headrace's.
"""

from __future__ import annotations

import json
import re
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

CPU_SECONDS = 2
_REASON_CHARACTERS = 300
_STACK_BYTES = 2**20  # The engine's threads have far more.
_STACK_OVERFLOW = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL)  # macOS may send the last.
_ALTERNATIVES = 20_000  # llguidance's own 2,000 is too few for an object with 500 optional properties.


def as_lark(grammar: str, directives: str) -> str:
    """Converts a grammar in Lark or GBNF to Lark. Raises `ValueError` if it is neither."""
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return directives + any_to_lark(grammar)
    except Exception as error:  # The reader of GBNF raises all kinds.
        raise ValueError(str(error)[:_REASON_CHARACTERS] or repr(error)) from None


def compile_lark(vocabulary: LLTokenizer, source: str) -> LLMatcher:
    """Returns the grammar's matcher, or raises `ValueError` with llguidance's reason."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_items_in_row=_ALTERNATIVES, verbose_errors=False)
    matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(source), log_level=0, limits=limits)
    matcher.compute_bitmask()  # Some faults show only now.
    if matcher.is_error():
        raise ValueError(_reason(matcher.get_error()))
    return matcher


def _reason(error: str) -> str:
    """Leaves out the listing of the grammar, and the middle of a long quotation. The cause may come last."""
    reason = " ".join(re.split(r"\n *[0-9]+ \| |\n<", error)[0].split())
    if len(reason) <= 2 * _REASON_CHARACTERS:
        return reason
    return f"{reason[:_REASON_CHARACTERS]} … {reason[-_REASON_CHARACTERS:]}"


class Sandbox:
    """The child process lives as long as this object, or until a grammar kills it."""

    def __init__(self, vocabulary: dict[str, Any]) -> None:
        """`vocabulary` holds the arguments of `LLTokenizer`."""
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the engine, which may still have requests to finish.
        )
        weakref.finalize(self, _kill, self._process)
        self._send([list(map(str, sys.path)), vocabulary])

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def lark(self, grammar: str, directives: str) -> str:
        """Returns the grammar as Lark, once the child has compiled it. Raises `ValueError` if it cannot."""
        assert self._process.stdout
        self._send([grammar, directives])
        if line := self._process.stdout.readline():
            source, problem = json.loads(line)
            if problem:
                raise ValueError(problem)
            return str(source)
        status = self._process.wait()
        if status == -signal.SIGPROF:
            raise ValueError(f"it takes more than {CPU_SECONDS} s. Simplify it.")
        if -status in _STACK_OVERFLOW:
            raise ValueError("its rules, references or properties form too long a chain. Simplify it.")
        raise ChildProcessError(f"the process that compiles grammars ended with status {status}")

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # The missing answer tells of it.
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def _serve() -> None:
    sys.path[:], arguments = json.loads(sys.stdin.readline())
    from llguidance import LLTokenizer

    vocabulary = LLTokenizer(**arguments)
    for line in sys.stdin:
        grammar, directives = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Nothing handles its signal.
        try:
            source, problem = as_lark(grammar, directives), ""
            compile_lark(vocabulary, source)
        except ValueError as error:
            source, problem = "", str(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([source, problem]), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    server = threading.Thread(target=_serve)
    server.start()
    server.join()
