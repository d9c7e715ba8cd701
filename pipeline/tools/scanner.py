"""Reads text that is still arriving. A method yields when it cannot decide without more of it."""

from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]
Sink = Callable[[str], object]
_NESTING = {"{": 1, "[": 1, "}": -1, "]": -1}


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self._recorded: list[str] | None = None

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

    def take_after_space(self, tag: str) -> Waiting[str]:
        yield from self.span()
        return (yield from self.take(tag))

    def span(self, characters: str | None = None) -> Waiting[str]:
        """Takes and returns a run of these characters, or else of white space."""
        taken = ""
        while not self.unread.lstrip(characters) and not self.ended:
            taken += self._cut(len(self.unread))
            yield
        return taken + self._cut(len(self.unread) - len(self.unread.lstrip(characters)))

    def until(self, *tags: str, sink: Sink = len) -> Waiting[str]:
        """Passes on what comes before the first of the tags. Takes and returns that, unless the text ends."""
        while not (found := [(self.unread.find(tag), tag) for tag in tags if tag in self.unread]):
            if self.ended:
                sink(self._cut(len(self.unread)))
                return ""
            held = max(size for tag in tags for size in range(len(tag)) if self.unread.endswith(tag[:size]))
            sink(self._cut(len(self.unread) - held))
            yield
        place, tag = min(found)
        sink(self._cut(place))
        return self._cut(len(tag))

    def before(self, tag: str) -> Waiting[str | None]:
        """Takes the tag and returns what comes before it, or None if the text ends first."""
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.until(tag, sink=pieces.append)) else None

    def rest(self, sink: Sink) -> Waiting[None]:
        while (yield from self.more()):
            sink(self._cut(len(self.unread)))

    def brackets(self, sink: Sink) -> Waiting[None]:
        """Passes on a JSON object or list, from its opening bracket to the one that matches it."""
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

    def json(self) -> Waiting[str]:
        """Takes white space, and then takes and returns a JSON object or list if one comes next."""
        yield from self.span()
        pieces: list[str] = []
        if self.unread.startswith(("{", "[")):
            yield from self.brackets(pieces.append)
        return "".join(pieces)

    def recording(self, reading: Waiting[T]) -> Waiting[tuple[T, str]]:
        """Returns the reading's result, and the text that it has taken."""
        recorded: list[str] = []
        self._recorded = recorded
        result = yield from reading
        self._recorded = None
        return result, "".join(recorded)

    def _cut(self, length: int) -> str:
        taken, self.unread = self.unread[:length], self.unread[length:]
        if self._recorded is not None:
            self._recorded.append(taken)
        return taken


class TrimmingSink:
    """Holds white space back until text follows it, since that beside a tag is only layout."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.held = ""

    def __call__(self, text: str) -> None:
        if kept := text.rstrip():
            self._sink(self.held + kept)
            self.held = ""
        self.held += text[len(kept) :]
