"""A step's plan. It maps model rows to logit rows to samples once, so that no stage counts again."""

from dataclasses import dataclass

from ..models.row import Row
from .request import Request


@dataclass(frozen=True, slots=True)
class Draw:
    """One token to sample."""

    sequence: int  # Its index in the request.
    position: int  # How many tokens that sequence has generated before this one.
    logit_row: int  # When a prompt fans out, all its draws share one.


@dataclass(frozen=True, slots=True)
class Sampling:
    """A request's draws in a step. Its logit rows are consecutive, and so are its samples."""

    request: Request
    draws: tuple[Draw, ...]
    first_sample: int

    @property
    def logit_rows(self) -> slice:
        return slice(self.draws[0].logit_row, self.draws[-1].logit_row + 1)


@dataclass(frozen=True, slots=True)
class Scoring:
    """Prompt tokens whose log-probabilities a step works out."""

    request: Request
    targets: tuple[int, ...]
    first_token: int  # In the batch: the token before the first target.
    first_sample: int


@dataclass(frozen=True, slots=True)
class Plan:
    number: int
    rows: tuple[Row, ...]
    copies: tuple[tuple[int, int], ...]  # Source and target blocks.
    logit_tokens: tuple[int, ...]  # For each logit row, its token in the batch.
    samplings: tuple[Sampling, ...]
    scorings: tuple[Scoring, ...]
    draw_count: int  # The samples of draws come first, and those of scorings after them.
    sample_count: int
