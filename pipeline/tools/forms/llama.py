"""Bare JSON objects that are the whole reply, as Llama 3 writes them."""

import re
from collections.abc import Collection
from dataclasses import replace

from ..calls import Call, calls_in
from ..choice import Tools
from ..layout import Layout
from ..scanner import Scanner, Waiting
from .interface import CallForm, Reply

_PYTHON_TAG = "<|python_tag|>"
_BARE = Layout(opens="", call='{"name": "NAME", "parameters": ARGUMENTS}', separator="\n")


class Llama3(CallForm):
    layouts = (_BARE, replace(_BARE, lead=_PYTHON_TAG))
    tags = (_PYTHON_TAG,)

    def recognises(self, template: str, added_tokens: Collection[str]) -> bool:
        return _PYTHON_TAG in added_tokens and bool(re.search(r'"parameters\\*":', template))

    def read_calls(self, text: Scanner, opener: str, tools: Tools) -> Waiting[list[Call]]:
        return calls_in((yield from text.json()), tools) if (yield from text.sees("{")) else []

    def read(self, text: Scanner, reply: Reply) -> Waiting[None]:
        called = False
        while reply.tools:
            lead = yield from text.span("; \n" if called else None)
            yield from text.take(_PYTHON_TAG)
            calls, taken = yield from text.recording(self.read_calls(text, "", reply.tools))
            if not calls:
                reply.add_content(("" if called else lead) + taken)
                return
            reply.add_call(*calls[0])
            called = True
