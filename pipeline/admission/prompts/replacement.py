"""Puts vectors into a prompt. All positions refer to the token ids as they were before any replacement."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ....models.step.row import Span
from ....stages.requests.errors import ContextExceeded, InvalidRequest


@dataclass(frozen=True, slots=True, kw_only=True)
class PromptReplacement:
    """Puts `token_ids` in the place of `replaces` tokens from `position` on."""

    name: str  # Errors call the replacement by this name.
    field: str  # Errors blame this option.
    position: int
    replaces: int = 1
    token_ids: tuple[int, ...]
    spans: tuple[Span, ...]  # They ascend and do not overlap. Their starts are relative to `token_ids`.

    @property
    def end(self) -> int:
        return self.position + self.replaces


@dataclass(frozen=True, slots=True)
class ExpandedPrompt:
    token_ids: tuple[int, ...]
    spans: tuple[Span, ...]  # They ascend and do not overlap.


def expand(token_ids: Sequence[int], unordered: Iterable[PromptReplacement], context: int) -> ExpandedPrompt:
    """Applies the replacements. Refuses those that overlap, and a result over `context` tokens."""
    ordered = sorted(unordered, key=lambda replacement: replacement.position)
    _check_positions(ordered, len(token_ids))
    expanded: list[int] = []
    spans: list[Span] = []
    done = 0
    for replacement in ordered:
        expanded += token_ids[done : replacement.position]
        spans += (Span(len(expanded) + span.start, span.vectors) for span in replacement.spans)
        expanded += replacement.token_ids
        done = replacement.end
        length = len(expanded) + len(token_ids) - done
        if length > context:
            grown = f"{replacement.name} brings the prompt to {length:,} tokens"
            raise ContextExceeded(f"{grown}; this model takes {context:,}. Shorten it.", replacement.field)
    return ExpandedPrompt((*expanded, *token_ids[done:]), tuple(spans))


def _check_positions(ordered: Sequence[PromptReplacement], length: int) -> None:
    for replacement in ordered:
        if replacement.end > length:
            covers = f"covers positions {replacement.position:,} to {replacement.end - 1:,}"
            message = f"{replacement.name} {covers}, but the prompt's last is {length - 1:,}"
            raise InvalidRequest(message, replacement.field)
    for earlier, later in pairwise(ordered):
        if later.position < earlier.end:
            message = f"{earlier.name} and {later.name} overlap at position {later.position:,}"
            raise InvalidRequest(message, earlier.field)
