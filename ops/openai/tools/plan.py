"""Turns a chat request's tools into options for the engine, and a parser for each choice."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ....pipeline import Engine, InvalidRequest
from ....pipeline.engine import markup_of
from ....pipeline.text.markup import CALL_CLOSES, CALL_OPENS, Markup
from ....stages.requests.output_options import OutputFormat, output_format
from ..protocol.requests import ChatRequest
from .choice import ToolChoice
from .grammar import call_grammar, is_tagged
from .parser import ReplyParser


class ToolPlan:
    def __init__(self, engine: Engine, request: ChatRequest, options: Mapping[str, Any]) -> None:
        """`options` are the request's own engine options, which `overrides` then goes over."""
        self._markup = markup = markup_of(engine)
        self._choice = choice = ToolChoice.of(request.tools, request.tool_choice, request.parallel_tool_calls)
        if choice.tools and not (choice.required or markup.call_form):
            message = (
                'tool_choice is "auto", but the form in which this model calls tools is unknown. '
                'Name a function, or give "required" or "none".'
            )
            raise InvalidRequest(message, "tool_choice")
        self.overrides = _grammar_options(choice, markup, options) if choice.tools else {}
        tags = list(markup.thinking_tags or ())
        if choice.tools and is_tagged(markup):
            tags += [CALL_OPENS, CALL_CLOSES]
        if any(markup.added.get(tag) in markup.special for tag in tags):
            self.overrides["skip_special_tokens"] = False  # The parser has to see the tags.

    def parser(self, prompt_token_ids: Sequence[int]) -> ReplyParser:
        """The prompt tells whether the template has already opened the thinking tag."""
        thinking = self._markup.thinking_after(prompt_token_ids) == "open"
        return ReplyParser(self._markup, self._choice, thinking=thinking)


def _grammar_options(choice: ToolChoice, markup: Markup, options: Mapping[str, Any]) -> dict[str, Any]:
    """A reply is either calls, or an answer in the request's own format."""
    own = output_format(options.get("response_format"), options.get("structured_outputs"))
    if own and own.kind != "json":
        message = f"structured_outputs.{own.kind} does not go with tools. Give a JSON schema, or no tools."
        raise InvalidRequest(message, own.field)
    if not (own or choice.needs_grammar):
        return {}
    grammar = call_grammar(choice, markup, json.loads(own.text) if own else None)
    output = OutputFormat("tools", "grammar", grammar)
    return {"response_format": None, "structured_outputs": {"grammar": output}}
