"""Reads text that is still arriving. A method yields when it cannot decide without more of it."""

from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]
Sink = Callable[[str], object]
_NESTING = {"{": 1, "}": -1}


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False

    def more(self) -> Waiting[bool]:
        while not (self.unread or self.ended):
            yield
        return bool(self.unread)

    def sees(self, tag: str) -> Waiting[bool]:
        while len(self.unread) < len(tag) and tag.startswith(self.unread) and not self.ended:
            yield
        return self.unread.startswith(tag)

    def take(self, tag: str) -> Waiting[str]:
        """Takes and returns the tag if it comes next, and else returns an empty string."""
        return self._cut(len(tag)) if (yield from self.sees(tag)) else ""

    def space(self, characters: str | None = None) -> Waiting[str]:
        taken = ""
        while not self.unread.lstrip(characters) and not self.ended:
            taken += self._cut(len(self.unread))
            yield
        return taken + self._cut(len(self.unread) - len(self.unread.lstrip(characters)))

    def until(self, tag: str, sink: Sink) -> Waiting[str]:
        """Passes on what comes before the tag. Takes and returns the tag, unless the text ends first."""
        while (place := self.unread.find(tag)) < 0 and not self.ended:
            held = next(size for size in reversed(range(len(tag))) if self.unread.endswith(tag[:size]))
            sink(self._cut(len(self.unread) - held))
            yield
        sink(self._cut(len(self.unread) if place < 0 else place))
        return self._cut(len(tag))

    def rest(self, sink: Sink) -> Waiting[None]:
        while (yield from self.more()):
            sink(self._cut(len(self.unread)))

    def braces(self, sink: Sink) -> Waiting[None]:
        """Passes on a JSON object, from its opening brace to the one that matches it."""
        depth, quoted, escaped = 0, False, False
        while (yield from self.more()):
            for length, character in enumerate(self.unread, 1):
                if quoted:
                    quoted = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                else:
                    quoted = character == '"'
                    depth += _NESTING.get(character, 0)
                if not depth:
                    sink(self._cut(length))
                    return
            sink(self._cut(len(self.unread)))

    def _cut(self, length: int) -> str:
        taken, self.unread = self.unread[:length], self.unread[length:]
        return taken
