"""Mistral's two forms, which open with the same tag."""

from collections.abc import Collection

from ..calls import Call, call_of, calls_in
from ..choice import NAME_CHARACTERS, Tools
from ..layout import JSON_CALL, Layout
from ..scanner import Scanner, Waiting
from .interface import CallForm

_OPENS, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class Mistral(CallForm):
    """Each call is a name and its arguments, from Mistral Small 3.2 on."""

    layouts = (Layout(opens=_OPENS, call=f"NAME{_ARGUMENTS}ARGUMENTS", separator=_OPENS),)
    tags = (_OPENS, _ID, _ARGUMENTS)

    def recognises(self, template: str, added_tokens: Collection[str]) -> bool:
        return _OPENS in template and _ARGUMENTS in template

    def read_calls(self, text: Scanner, opener: str, tools: Tools) -> Waiting[list[Call]]:
        yield from text.span()
        if not (name := (yield from text.span(NAME_CHARACTERS))):
            return calls_in((yield from text.json()), tools)
        if (yield from text.take(_ID)):
            yield from text.span(NAME_CHARACTERS)
        yield from text.take(_ARGUMENTS)
        return call_of(name, (yield from text.json()), tools)


class MistralList(Mistral):
    """The calls are one JSON list, in Mistral 7B, Nemo, Mixtral and Ministral 8B."""

    layouts = (Layout(opens=_OPENS, lead="[", call=JSON_CALL, separator=", ", closes="]"),)

    def recognises(self, template: str, added_tokens: Collection[str]) -> bool:
        return _OPENS in template
