"""A JSON object between tags, as Hermes, Qwen, SmolLM3 and Granite 4 write it."""

import re
from collections.abc import Collection

from ..calls import Call, calls_in
from ..choice import Tools
from ..layout import JSON_CALL, Layout
from ..scanner import Scanner, Waiting
from .interface import CallForm, read_closing

OPENS, CLOSES = "<tool_call>", "</tool_call>"
TAGGED_JSON = Layout(opens=OPENS, call=f"\n{JSON_CALL}\n{CLOSES}", separator=f"\n{OPENS}")


class Hermes(CallForm):
    layouts = (TAGGED_JSON,)
    tags = (OPENS, CLOSES)

    def recognises(self, template: str, added_tokens: Collection[str]) -> bool:
        return OPENS in template and bool(re.search(r'"arguments\\*":', template))

    def read_calls(self, text: Scanner, opener: str, tools: Tools) -> Waiting[list[Call]]:
        return read_tagged_json(text, tools)


def read_tagged_json(text: Scanner, tools: Tools) -> Waiting[list[Call]]:
    calls = calls_in((yield from text.json()), tools)
    return calls if calls and (yield from read_closing(text, CLOSES)) else []
