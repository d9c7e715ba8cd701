"""A step's plan. It maps model rows to logit rows to samples once, so that no stage counts again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...models.step.row import Row
from ..decoding.beam.beam import Beam
from ..requests.request import Request


@dataclass(frozen=True, slots=True)
class Draw:
    """One token to sample."""

    sequence: int  # Its index in the request.
    position: int  # How many tokens that sequence has generated before this one.
    logit_row: int  # When a prompt fans out, all its draws share one.
    draft: int | None = None  # The token that it follows. It counts only if the draw before gave that.


@dataclass(frozen=True, slots=True)
class Sampling:
    """A request's draws in a step. Its logit rows are consecutive, and so are its samples."""

    request: Request
    draws: tuple[Draw, ...]
    first_sample: int
    processed: bool = field(default=False, kw_only=True)  # It draws from what its processors leave.

    @property
    def logit_rows(self) -> slice:
        return slice(self.draws[0].logit_row, self.draws[-1].logit_row + 1)

    @property
    def samples(self) -> slice:
        return slice(self.first_sample, self.first_sample + len(self.draws))

    def accepted(self, tokens: Sequence[int]) -> Iterator[tuple[int, Draw]]:
        """Given each draw's token, the draws that follow no wrong draft, with their indices."""
        right = True
        for index, draw in enumerate(self.draws):
            if right := draw.draft is None or (right and draw.draft == tokens[index - 1]):
                yield index, draw


@dataclass(frozen=True, slots=True)
class Selection(Sampling):
    """A slice of a search's round: a draw for each beam in it, and the best continuations of them all."""

    beams: tuple[Beam, ...]  # The whole round's, by the draws' sequence.
    candidates: int
    first_candidate: int  # The sample in whose place they start.


@dataclass(frozen=True, slots=True)
class Scoring:
    """Prompt tokens whose log-probabilities a step works out."""

    request: Request
    targets: tuple[int, ...]
    first_token: int  # In the batch: the token before the first target.
    first_sample: int

    @property
    def tokens(self) -> slice:
        return slice(self.first_token, self.first_token + len(self.targets))

    @property
    def samples(self) -> slice:
        return slice(self.first_sample, self.first_sample + len(self.targets))


@dataclass(frozen=True, slots=True)
class Readout:
    """A hidden state to return."""

    request: Request
    token: int  # In the batch.
    words: slice  # Of the step's samples, in whose place it lies.


@dataclass(frozen=True, slots=True)
class Plan:
    number: int
    rows: tuple[Row, ...]
    copies: tuple[tuple[tuple[int, int], ...], ...]  # For each cache group, source and target blocks.
    logit_tokens: tuple[int, ...]  # For each logit row, its token in the batch.
    samplings: tuple[Sampling, ...]
    selections: tuple[Selection, ...]
    scorings: tuple[Scoring, ...]
    readouts: tuple[Readout, ...]
    draw_count: int  # The samples of draws come first, and all else that the step returns after them.
    sample_count: int
    drafting: bool  # The step is the draft model's, and its draws are drafts.
