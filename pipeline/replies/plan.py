"""Turns a request's tools into options for the stages, and reads the sequences that come back."""

import json
import secrets
from dataclasses import replace
from typing import Any, TypeVar

from ...stages.requests.config import GenerationConfig
from ...stages.requests.errors import InvalidRequest
from ...stages.requests.output_options import OutputFormat, has_format, output_format
from ..admission.grammars.calls import call_grammar
from ..admission.grammars.schemas import enforceable
from ..results import Sequence, Update
from ..text.markup import Markup
from ..tools.choice import ToolChoice
from .parser import ReplyParser

Output = TypeVar("Output", Sequence, Update)


class ReplyPlan:
    """What a reply to messages may be. The request runs with the attribute `config`."""

    def __init__(self, markup: Markup, config: GenerationConfig) -> None:
        self._markup = markup
        self._choice = choice = ToolChoice.of(config)
        overrides: dict[str, Any] = {}
        if config.chooses_tools:
            overrides = _grammar_options(choice, markup, config) if choice.tools else {}
        elif has_format(config.response_format, config.structured_outputs):
            self._choice = choice = ToolChoice({})  # The format leaves no room for calls.
        self._constrained = bool(overrides)
        tags = [*(markup.thinking_tags or ()), *(markup.form.tags if choice.tools else ())]
        # The parser has to see these, so the stages keep all special tokens, and `_read` skips them.
        self._special_tags = {markup.added[tag] for tag in tags if markup.added.get(tag) in markup.special}
        self._skips_special = config.skip_special_tokens and bool(self._special_tags)
        if self._skips_special:
            overrides["skip_special_tokens"] = False
        self.config = GenerationConfig(**config.given() | overrides) if overrides else config
        self._id_prefix = f"call_{secrets.token_hex(10)}"
        self._parsers: dict[int, ReplyParser] = {}

    def read_update(self, update: Update, prompt: tuple[int, ...]) -> Update:
        """Fills in the reasoning, the content and the calls. A sequence's updates have to come in order."""
        if update.index not in self._parsers:
            self._parsers[update.index] = self._parser(update.index, prompt)
        return self._read(update, self._parsers[update.index])

    def read_sequence(self, sequence: Sequence, prompt: tuple[int, ...]) -> Sequence:
        """Gives what the sequence's updates join to, with the same ids."""
        return self._read(sequence, self._parser(sequence.index, prompt))

    def _parser(self, index: int, prompt: tuple[int, ...]) -> ReplyParser:
        thinking = self._markup.thinking_after(prompt) == "open"
        id_prefix = f"{self._id_prefix}{index:04x}"
        return ReplyParser(
            self._markup, self._choice, id_prefix, thinking=thinking, constrained=self._constrained
        )

    def _read(self, output: Output, parser: ReplyParser) -> Output:
        text = tagged = output.text
        if self._skips_special:
            # The token that ends a sequence is not in its text, where its spelling may be.
            unwritten = None if self.config.include_stop_str_in_output else output.stop_reason
            ends_unwritten = bool(output.token_ids) and output.token_ids[-1] == unwritten
            for token in output.token_ids[:-1] if ends_unwritten else output.token_ids:
                if special := self._markup.special.get(token):
                    text = text.replace(special, "", 1)
                    tagged = tagged if token in self._special_tags else tagged.replace(special, "", 1)
        parsed = parser.add(tagged, last=output.finish_reason is not None)
        return replace(
            output, text=text, reasoning=parsed.reasoning, content=parsed.content, tool_calls=parsed.calls
        )


def _grammar_options(choice: ToolChoice, markup: Markup, config: GenerationConfig) -> dict[str, Any]:
    """A reply is either calls, or an answer in the request's own format."""
    own = output_format(config.response_format, config.structured_outputs)
    if own and own.kind != "json":
        message = f"structured_outputs.{own.kind} does not go with tools. Give a JSON schema, or no tools."
        raise InvalidRequest(message, own.field)
    if not (own or choice.needs_grammar):
        return {}
    answer = enforceable(json.loads(own.text), "schema", own.field) if own else None
    try:
        grammar = call_grammar(choice, markup, answer)
    except (TypeError, RecursionError) as error:
        raise InvalidRequest(f"a tool's parameters are not JSON: {error}", "tools") from None
    output = OutputFormat("tools", "grammar", grammar)
    return {"response_format": None, "structured_outputs": {"grammar": output}}
