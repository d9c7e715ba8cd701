"""The form that we teach a model which has none that we know."""

from collections.abc import Collection

from ..calls import Call, calls_in
from ..choice import Tools
from ..scanner import Scanner, Waiting
from .hermes import Hermes
from .interface import Reply, read_closing

_FENCE = "```"


class Generic(Hermes):
    """Asks for Hermes's form. Untrained models often leave out the tags, or fence the JSON."""

    writes_past_calls = True
    result_role = "user"

    def recognises(self, template: str, added_tokens: Collection[str]) -> bool:
        return True

    def read(self, text: Scanner, reply: Reply) -> Waiting[None]:
        while reply.tools and not reply.constrained:  # No grammar would have checked such a call.
            calls, taken = yield from text.recording(_read_untagged(text, reply.tools))
            if not calls:
                text.unread = taken + text.unread
                break
            for call in calls:
                reply.add_call(*call)
        yield from super().read(text, reply)


def _read_untagged(text: Scanner, tools: Tools) -> Waiting[list[Call]]:
    if fenced := (yield from text.take_after_space(_FENCE)):
        for language in ("json", "tool_call", "tool_code"):
            yield from text.take(language)
    calls = calls_in((yield from text.json()), tools)
    if calls and fenced and not (yield from read_closing(text, _FENCE)):
        return []
    yield from text.span()
    return calls
