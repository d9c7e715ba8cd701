"""Decides whether a request may think first, and holds its answer's grammar or catalog back until then."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ...stages.processors.interface import Constraint, LogitsProcessor
from ...stages.processors.thinking import ReasoningConstraint, ReasoningProcessor, ThinkingTokens
from ...stages.requests.config import GenerationConfig
from ...stages.requests.errors import InvalidRequest
from ..text.markup import Markup


@dataclass(frozen=True, slots=True)
class Reasoning:
    tokens: ThinkingTokens
    opened: bool  # Whether the prompt has already opened the thinking.
    budget: int | None
    eos_token_ids: Collection[int]

    @classmethod
    def of(
        cls,
        markup: Markup,
        chat: bool,
        token_ids: Sequence[int],
        config: GenerationConfig,
        eos_token_ids: Collection[int],
    ) -> "Reasoning | None":
        budget = config.thinking_token_budget
        if not markup.thinking:
            if budget is not None:
                message = "thinking_token_budget needs a model with thinking tags, and this one has none"
                raise InvalidRequest(message, "thinking_token_budget")
            return None
        state = markup.thinking_after(token_ids)
        # Text that is merely continued, such as a history of items, invites no thinking.
        if state == "open" or (state is None and (chat or budget is not None)):
            return cls(markup.thinking, state == "open", budget, eos_token_ids)
        return None

    def before(
        self, processor: LogitsProcessor[Any] | None, constraint: Constraint[Any] | None
    ) -> tuple[LogitsProcessor[Any] | None, Constraint[Any] | None]:
        """Wraps the answer's processor and constraint so that they apply only after the thinking."""
        settings = self.tokens, self.opened, self.budget, self.eos_token_ids
        wrapped = ReasoningConstraint(constraint, *settings) if constraint else None
        if processor is None and constraint is None and self.budget is None:
            return None, None
        if wrapped and processor is constraint:
            return wrapped, wrapped
        return ReasoningProcessor(processor, *settings), wrapped
