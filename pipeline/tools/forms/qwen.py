"""A tag for the function and one for each parameter, as Qwen3-Coder and Qwen3.5 write them."""

from collections.abc import Collection

from ..calls import Call, call_of, call_of_texts
from ..choice import NAME_CHARACTERS, Tools
from ..layout import Layout
from ..scanner import Scanner, Waiting
from .hermes import CLOSES, OPENS, TAGGED_JSON, read_tagged_json
from .interface import CallForm

_FUNCTION, _PARAMETER = "<function=", "<parameter="


class QwenXML(CallForm):
    """Only JSON can be held to a schema, so the layouts have that. The model often omits the outer tag."""

    layouts = (
        TAGGED_JSON,
        Layout(opens=_FUNCTION, call="NAME>\nARGUMENTS\n</function>", separator=f"\n{_FUNCTION}"),
    )
    tags = (OPENS, CLOSES)

    def recognises(self, template: str, added_tokens: Collection[str]) -> bool:
        return OPENS in template and _PARAMETER in template

    def read_calls(self, text: Scanner, opener: str, tools: Tools) -> Waiting[list[Call]]:
        if opener == OPENS and not (yield from text.take_after_space(_FUNCTION)):
            return (yield from read_tagged_json(text, tools))
        name = yield from text.span(NAME_CHARACTERS)
        if name not in tools or not (yield from text.take(">")):
            return []
        arguments, texts = (yield from text.json()), {}
        while not arguments and (yield from text.take_after_space(_PARAMETER)):
            key, value = (yield from text.before(">")), (yield from text.before("</parameter>"))
            if key is None or value is None:
                return []
            texts[key] = value.removeprefix("\n").removesuffix("\n")
        if not (yield from text.take_after_space("</function>")):
            return []
        yield from text.take_after_space(CLOSES)
        return call_of(name, arguments, tools) if arguments else call_of_texts(name, texts, tools)
