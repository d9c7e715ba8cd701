"""Splits one choice's text into reasoning, content and tool calls, however it is cut into pieces."""

import secrets
from dataclasses import dataclass, field

from ....pipeline.text.markup import CALL_CLOSES, CALL_OPENS, PYTHON_TAG, Markup
from .calls import parse_call
from .choice import ToolChoice
from .grammar import is_tagged
from .scanner import Scanner, Sink, Waiting


@dataclass(slots=True, kw_only=True)
class CallDelta:
    index: int
    id: str | None = None  # Only a call's first delta has the id and the name.
    name: str | None = None
    arguments: str = ""


@dataclass(slots=True, kw_only=True)
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)  # There is at most one for each index.


class _TrimmingSink:
    """Holds white space back until text follows it, since that beside a tag is only layout."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.held = ""

    def __call__(self, text: str) -> None:
        if kept := text.rstrip():
            self._sink(self.held + kept)
            self.held = ""
        self.held += text[len(kept) :]


class ReplyParser:
    def __init__(self, markup: Markup, choice: ToolChoice, *, thinking: bool) -> None:
        """`thinking` says that the prompt has opened the thinking tag."""
        self._markup = markup
        self._choice = choice
        self._text = Scanner()
        self._delta = Delta()
        self._calls = 0
        self._reading = self._read(thinking)

    @property
    def has_calls(self) -> bool:
        return self._calls > 0

    def add(self, text: str) -> Delta:
        self._text.unread += text
        next(self._reading, None)
        delta, self._delta = self._delta, Delta()
        return delta

    def finish(self, text: str = "") -> Delta:
        """Takes the last text, and returns what was held back."""
        self._text.ended = True
        return self.add(text)

    def _read(self, thinking: bool) -> Waiting[None]:
        if self._markup.thinking_tags:
            yield from self._thinking(*self._markup.thinking_tags, opened=thinking)
        if self._choice.required:
            yield from self._enforced_calls()
        elif self._choice.tools:
            yield from self._tagged_calls() if is_tagged(self._markup) else self._bare_calls()
        yield from self._text.rest(self._add_content)

    def _thinking(self, opens: str, closes: str, *, opened: bool) -> Waiting[None]:
        text = self._text
        lead = yield from text.space()
        if (yield from text.take(opens)) or opened:
            yield from text.space()
            yield from text.until(closes, _TrimmingSink(self._add_reasoning))
            yield from text.space("\n")
        else:
            text.unread = lead + text.unread

    def _enforced_calls(self) -> Waiting[None]:
        """The grammar vouches for these, so their arguments are passed on as they come."""
        text, skip = self._text, len
        while (yield from text.until('{"name": "', skip)):
            name: list[str] = []
            if (yield from text.until('"', name.append)):
                self._add_call("".join(name))
                yield from text.until(": ", skip)
                yield from text.braces(self._add_arguments)

    def _tagged_calls(self) -> Waiting[None]:
        text, content = self._text, _TrimmingSink(self._add_content)
        while (yield from text.until(CALL_OPENS, content)):
            lead = yield from text.space()
            body: list[str] = []
            # An argument may hold the closing tag.
            if (yield from text.sees("{")):
                yield from text.braces(body.append)
            elif (yield from text.sees("<function=")):
                body.append((yield from text.until("</function>", body.append)))
            closes = yield from text.until(CALL_CLOSES, body.append)
            if call := parse_call("".join(body), self._choice.tools):
                self._add_call(*call)
                content.held = ""
            else:
                content(CALL_OPENS + lead + "".join(body) + closes)
        if not self.has_calls:
            self._add_content(content.held)

    def _bare_calls(self) -> Waiting[None]:
        text = self._text
        while True:
            lead = yield from text.space("; \n" if self.has_calls else None)
            yield from text.take(PYTHON_TAG)
            body: list[str] = []
            if (yield from text.sees("{")):
                yield from text.braces(body.append)
            if not (call := parse_call("".join(body), self._choice.tools)):
                self._add_content(("" if self.has_calls else lead) + "".join(body))
                return
            self._add_call(*call)

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def _add_content(self, text: str) -> None:
        self._delta.content += text

    def _add_call(self, name: str, arguments: str = "") -> None:
        call_id = f"call_{secrets.token_hex(12)}"
        self._delta.calls.append(CallDelta(index=self._calls, id=call_id, name=name, arguments=arguments))
        self._calls += 1

    def _add_arguments(self, text: str) -> None:
        if not self._delta.calls:
            self._delta.calls.append(CallDelta(index=self._calls - 1))
        self._delta.calls[-1].arguments += text
