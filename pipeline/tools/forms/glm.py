"""The function's name, and tags for each key and value, as GLM-4.5 and its successors write them."""

from collections.abc import Collection

from ..calls import Call, call_of_texts
from ..choice import NAME_CHARACTERS, Tools
from ..scanner import Scanner, Waiting
from .hermes import CLOSES, OPENS, TAGGED_JSON, read_tagged_json
from .interface import CallForm


class GLM(CallForm):
    layouts = (TAGGED_JSON,)  # Only JSON can be held to a schema.
    tags = (OPENS, CLOSES, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def recognises(self, template: str, added_tokens: Collection[str]) -> bool:
        return OPENS in template and "<arg_key>" in template

    def read_calls(self, text: Scanner, opener: str, tools: Tools) -> Waiting[list[Call]]:
        yield from text.span()
        if not (name := (yield from text.span(NAME_CHARACTERS))):
            return (yield from read_tagged_json(text, tools))
        texts = {}
        while (yield from text.take_after_space("<arg_key>")):
            key = yield from text.before("</arg_key>")
            if key is None or not (yield from text.take_after_space("<arg_value>")):
                return []
            if (value := (yield from text.before("</arg_value>"))) is None:
                return []
            texts[key.strip()] = value
        # A reply that was cut between two arguments would otherwise pass for a whole call.
        return call_of_texts(name, texts, tools) if (yield from text.take(CLOSES)) else []
