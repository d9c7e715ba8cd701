"""What a request gives back."""

from dataclasses import dataclass

from torch import Tensor

from ..stages.processors.interface import Item
from ..stages.requests.request import FinishReason


@dataclass(frozen=True, slots=True, kw_only=True)
class _Tokens:
    index: int  # Which of the request's sequences.
    text: str
    token_ids: list[int]  # A final end-of-sequence or stop token is here, but not in the text.
    logprobs: list[float]
    top_logprobs: list[dict[int, float]] | None  # The likeliest tokens at each position, if asked for.
    stop_reason: str | int | None  # The stop string or token id.
    items: list[Item]  # With a catalog or `combo_token_size`.
    score: float | None  # What a beam is ranked by.


@dataclass(frozen=True, slots=True, kw_only=True)
class Update(_Tokens):
    """What one sequence has gained since its last update. Text may lag behind the tokens."""

    finish_reason: FinishReason | None  # Set in the sequence's last update.


@dataclass(frozen=True, slots=True, kw_only=True)
class Sequence(_Tokens):
    finish_reason: FinishReason

    @property
    def cum_logprob(self) -> float:
        return sum(self.logprobs, 0.0)


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # Of the prompt's, those that came from the prefix cache.
    output_tokens: int  # Of all sequences together.


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    request_id: str
    sequences: list[Sequence]
    usage: Usage
    catalog_version: str | None  # Of the catalog that the items are from.
    hidden_states: Tensor | None  # If asked for: float32 [hidden], of the prompt's last position.
    weights_version: str | int
    prompt_token_ids: list[int]
    # If asked for, aligned with the prompt. Its first token follows nothing, and has None.
    prompt_logprobs: list[float | None] | None
    prompt_top_logprobs: list[dict[int, float] | None] | None
