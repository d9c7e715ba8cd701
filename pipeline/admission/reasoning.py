"""Where a request's thinking comes before the rules of its answer."""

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
    """The thinking that may come before a request's answer."""

    tokens: ThinkingTokens
    opened: bool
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
        self, rules: LogitsProcessor[Any] | None, constraint: Constraint[Any] | None
    ) -> tuple[LogitsProcessor[Any] | None, Constraint[Any] | None]:
        """The processor that masks and the constraint that the dispatcher follows, both put off."""
        terms = self.tokens, self.opened, self.budget, self.eos_token_ids
        followed = ReasoningConstraint(constraint, *terms) if constraint else None
        if rules is constraint and (rules or self.budget is None):
            return followed, followed
        return ReasoningProcessor(rules, *terms), followed
