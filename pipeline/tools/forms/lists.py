"""A JSON list after a tag, as Granite 3 and Phi-4-mini write it."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..calls import Call, calls_in
from ..choice import Tools
from ..layout import JSON_CALL, Layout
from ..scanner import Scanner, Waiting
from .interface import EXAMPLE, CallForm

_OPENS, _CLOSES = "<|tool_call|>", "<|/tool_call|>"
_LIST = Layout(opens=_OPENS, lead="[", call=JSON_CALL, separator=", ", closes="]")


class Granite(CallForm):
    layouts = (_LIST,)
    tags = (_OPENS,)

    def recognises(self, template: str, added_tokens: Collection[str]) -> bool:
        return "<|start_of_role|>" in template and _OPENS in added_tokens

    def read_calls(self, text: Scanner, opener: str, tools: Tools) -> Waiting[list[Call]]:
        return calls_in((yield from text.json()), tools)


class Phi(CallForm):
    layouts = (replace(_LIST, closes=f"]{_CLOSES}"),)
    tags = (_OPENS, _CLOSES)
    result_role = "tool_response"  # The template makes a tag of any role, and that of `tool` lists tools.

    def recognises(self, template: str, added_tokens: Collection[str]) -> bool:
        return "<|/tool|>" in template

    def read_calls(self, text: Scanner, opener: str, tools: Tools) -> Waiting[list[Call]]:
        calls = calls_in((yield from text.json()), tools)
        yield from text.take_after_space(_CLOSES)
        return calls

    def instructions(self, functions: Sequence[Mapping[str, Any]], *, required: bool) -> str:
        listed = json.dumps(functions, ensure_ascii=False)
        return f"To call a tool, write {self.layouts[0].write([EXAMPLE])}<|tool|>{listed}<|/tool|>"
