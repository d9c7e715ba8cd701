"""Lays vectors into a prompt. Everything is placed against the token ids as they were before any of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ....models.step.row import Span
from ....stages.requests.errors import ContextExceeded, InvalidRequest


@dataclass(frozen=True, slots=True, kw_only=True)
class PromptReplacement:
    """Puts `token_ids` in the place of `replaces` tokens from `position` on."""

    name: str  # What an error calls it,
    field: str  # and the option that the error blames.
    position: int
    replaces: int = 1
    token_ids: tuple[int, ...]
    spans: tuple[Span, ...]  # In order and apart. Their starts count from the first of `token_ids`.

    @property
    def end(self) -> int:
        return self.position + self.replaces


@dataclass(frozen=True, slots=True)
class ExpandedPrompt:
    token_ids: tuple[int, ...]
    spans: tuple[Span, ...]  # In order and apart.


def expand(token_ids: Sequence[int], expansions: Iterable[PromptReplacement], context: int) -> ExpandedPrompt:
    """Takes the expansions in any order. Refuses those that overlap, and a result over `context` tokens."""
    ordered = sorted(expansions, key=lambda expansion: expansion.position)
    _check_places(ordered, len(token_ids))
    expanded: list[int] = []
    spans: list[Span] = []
    done = 0
    for expansion in ordered:
        expanded += token_ids[done : expansion.position]
        spans += (Span(len(expanded) + span.start, span.vectors) for span in expansion.spans)
        expanded += expansion.token_ids
        done = expansion.end
        if (length := len(expanded) + len(token_ids) - done) > context:
            grown = f"{expansion.name} brings the prompt to {length:,} tokens"
            raise ContextExceeded(f"{grown}; this model takes {context:,}. Shorten it.", expansion.field)
    return ExpandedPrompt((*expanded, *token_ids[done:]), tuple(spans))


def _check_places(ordered: Sequence[PromptReplacement], length: int) -> None:
    for expansion in ordered:
        if expansion.end > length:
            covers = f"{expansion.name} covers positions {expansion.position:,} to {expansion.end - 1:,}"
            raise InvalidRequest(f"{covers}, but the prompt's last is {length - 1:,}", expansion.field)
    for one, later in pairwise(ordered):
        if later.position < one.end:
            message = f"{one.name} and {later.name} overlap at position {later.position:,}"
            raise InvalidRequest(message, one.field)
