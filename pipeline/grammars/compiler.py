"""Compiles formats to llguidance's matchers, and keeps the latest. Used on the admission thread only."""

from __future__ import annotations

import json
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

from ...stages.errors import InvalidRequest
from ...stages.output_options import OutputFormat
from ...stages.processors.grammar import Grammar
from ..prompts.tokenizer import Tokenizer
from .lark import json_rule

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

CACHED_GRAMMARS = 64


class Compiler:
    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._matchers: dict[OutputFormat, LLMatcher] = {}  # The one that was used last comes last.

    def grammar(self, output: OutputFormat) -> Grammar:
        if not (self._tokenizer and self._eos_token_ids):
            message = f"{output.field} needs a checkpoint with a tokenizer and an end-of-sequence token"
            raise InvalidRequest(message, output.field)
        matcher = self._matchers.pop(output) if output in self._matchers else self._compile(output)
        self._matchers[output] = matcher
        if len(self._matchers) > CACHED_GRAMMARS:
            del self._matchers[next(iter(self._matchers))]
        # A matcher serves one thread at a time, and this copy goes to the compute thread.
        return Grammar(matcher.deep_copy(), self._eos_token_ids)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        from llguidance import LLTokenizer

        assert self._tokenizer
        backend = self._tokenizer.backend
        size = max(self._vocab_size, backend.get_vocab_size())
        return LLTokenizer(backend.to_str(), n_vocab=size, eos_token=sorted(self._eos_token_ids))

    def _compile(self, output: OutputFormat) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits, grammar_from

        try:
            source = (
                grammar_from("lark", f"start: {json_rule(json.loads(output.text))}")
                if output.kind == "json"
                else grammar_from(output.kind, output.text)
            )
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._vocabulary, source, log_level=0, limits=limits)
            matcher.compute_bitmask()  # Some faults show only now.
            problem = matcher.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            raise InvalidRequest(f"{output.field} does not compile: {problem[:300]}", output.field)
        return matcher
