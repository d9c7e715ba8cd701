"""Splits one sequence's text into reasoning, content and tool calls, however it is cut into pieces."""

from dataclasses import dataclass, field, replace

from ..results import ToolCall
from ..text.markup import Markup
from ..tools.choice import ToolChoice
from ..tools.scanner import Scanner, TrimmingSink, Waiting


@dataclass(slots=True, kw_only=True)
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)  # There is at most one for each index.


class ReplyParser:
    """The `Reply` of a call form."""

    def __init__(
        self, markup: Markup, choice: ToolChoice, id_prefix: str, *, thinking: bool, constrained: bool
    ) -> None:
        """`thinking` says that the prompt has opened the thinking tag."""
        self.tools = choice.tools
        self.constrained = constrained
        self._markup = markup
        self._id_prefix = id_prefix
        self._text = Scanner()
        self._parsed = Parsed()
        self._calls = 0
        self._reading = self._read(thinking, choice.required)

    def add(self, text: str, *, last: bool = False) -> Parsed:
        """Returns what is new. After the last text nothing is held back."""
        self._text.unread += text
        self._text.ended = last
        next(self._reading, None)
        parsed, self._parsed = self._parsed, Parsed()
        return parsed

    def add_reasoning(self, text: str) -> None:
        self._parsed.reasoning += text

    def add_content(self, text: str) -> None:
        self._parsed.content += text

    def add_call(self, name: str, arguments: str = "") -> None:
        call = ToolCall(
            index=self._calls, id=f"{self._id_prefix}{self._calls}", name=name, arguments=arguments
        )
        self._parsed.calls.append(call)
        self._calls += 1

    def _add_arguments(self, text: str) -> None:
        calls = self._parsed.calls
        call = calls.pop() if calls else ToolCall(index=self._calls - 1, id="", name="", arguments="")
        calls.append(replace(call, arguments=call.arguments + text))

    def _read(self, thinking: bool, required: bool) -> Waiting[None]:
        if self._markup.thinking_tags:
            yield from self._thinking(*self._markup.thinking_tags, opened=thinking)
        yield from self._required_calls() if required else self._markup.form.read(self._text, self)
        yield from self._text.rest(self.add_content)

    def _thinking(self, opens: str, closes: str, *, opened: bool) -> Waiting[None]:
        text = self._text
        lead = yield from text.span()
        if (yield from text.take(opens)) or opened:
            yield from text.span()
            yield from text.until(closes, sink=TrimmingSink(self.add_reasoning))
            yield from text.span("\n")
        else:
            text.unread = lead + text.unread

    def _required_calls(self) -> Waiting[None]:
        """The grammar vouches for these, so their arguments are passed on as they come."""
        text, layout = self._text, self._markup.form.layouts[0]
        head, middle, tail = layout.call_parts
        before_name = layout.opens + layout.lead + head
        while (yield from text.until(before_name)) and (name := (yield from text.before(middle))):
            self.add_call(name)
            yield from text.brackets(self._add_arguments)
            before_name = tail + layout.separator + head
