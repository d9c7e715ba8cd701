"""DeepSeek's two forms, which share their tags."""

from collections.abc import Collection

from ..calls import Call, call_of
from ..choice import NAME_CHARACTERS, Tools
from ..layout import Layout
from ..scanner import Scanner, Waiting
from .interface import CallForm, read_closing

_OPENS, _CLOSES, _BEGIN, _END, _SEPARATOR = (
    f"<\N{FULLWIDTH VERTICAL LINE}tool▁{name}\N{FULLWIDTH VERTICAL LINE}>"
    for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
_FENCED = f"{_BEGIN}function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```{_END}"


class DeepSeek(CallForm):
    """The arguments stand in a code fence, in V3, R1 and its distills."""

    layouts = (Layout(opens=_OPENS, call=_FENCED, separator="\n", closes=_CLOSES),)
    tags = (_OPENS, _CLOSES, _BEGIN, _END, _SEPARATOR)
    # R1's template drops calls that come with content, and opens and closes only some of the others.
    writes_past_calls = True

    def recognises(self, template: str, added_tokens: Collection[str]) -> bool:
        return _OPENS in template and "```json" in template

    def read_calls(self, text: Scanner, opener: str, tools: Tools) -> Waiting[list[Call]]:
        calls = []
        while (yield from text.take_after_space(_BEGIN)):
            name = yield from text.span(NAME_CHARACTERS)
            yield from text.take(_SEPARATOR)
            name = (yield from text.span(NAME_CHARACTERS)) or name  # The first was the call's type.
            yield from text.take_after_space("```json")
            call = call_of(name, (yield from text.json()), tools)
            yield from text.take_after_space("```")
            if not (call and (yield from read_closing(text, _END))):
                return []
            calls += call
        yield from text.take(_CLOSES)
        return calls


class DeepSeekV31(DeepSeek):
    """The arguments follow the name directly, from V3.1 on."""

    layouts = (
        Layout(opens=_OPENS, call=f"{_BEGIN}NAME{_SEPARATOR}ARGUMENTS{_END}", separator="", closes=_CLOSES),
    )

    def recognises(self, template: str, added_tokens: Collection[str]) -> bool:
        return _OPENS in template
