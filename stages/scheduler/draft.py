"""A plan in the making, with what is left of the step's budgets."""

from dataclasses import replace

from ...models.limits import StepLimits
from ...models.row import Row
from ..plan import Draw, Plan, Sampling, Scoring
from ..request import Request


class PlanDraft:
    def __init__(self, number: int, limits: StepLimits) -> None:
        self.number = number
        self.rows: list[Row] = []
        self.copies: list[tuple[int, int]] = []
        self.starved = False  # Some row had to be left out for want of a block.
        self.token_count = 0
        self._limits = limits
        self._logit_tokens: list[int] = []
        self._draws: dict[Request, list[Draw]] = {}
        self._draw_count = 0
        self._scorings: list[Scoring] = []

    @property
    def room(self) -> int:
        """How many tokens another row may have."""
        return self._limits.tokens - self.token_count if len(self.rows) < self._limits.rows else 0

    @property
    def draws_left(self) -> int:
        """How widely a prompt may fan out, with a draw kept for every row that may follow."""
        return self._limits.draws - self._draw_count - (self._limits.rows - len(self.rows) - 1)

    def add_row(self, row: Row) -> None:
        self.rows.append(row)
        self.token_count += len(row.token_ids)

    def add_logit_row(self) -> int:
        """Asks for the logits of the last row's last token."""
        self._logit_tokens.append(self.token_count - 1)
        return len(self._logit_tokens) - 1

    def add_draw(self, request: Request, draw: Draw) -> int:
        """Returns the index of its sample. A request's draws have to be added one after another."""
        self._draws.setdefault(request, []).append(draw)
        self._draw_count += 1
        return self._draw_count - 1

    def add_scoring(self, request: Request, start: int, end: int) -> None:
        """Scores the prompt tokens that follow the last row's positions from `start` to `end`."""
        row = self.rows[-1]
        first_token = self.token_count - len(row.token_ids) + start - row.start
        self._scorings.append(Scoring(request, request.prompt[start + 1 : end + 1], first_token, 0))

    def finish(self) -> Plan:
        samplings, scorings, sample = [], [], 0
        for request, draws in self._draws.items():
            samplings.append(Sampling(request, tuple(draws), sample))
            sample += len(draws)
        for scoring in self._scorings:
            scorings.append(replace(scoring, first_sample=sample))
            sample += len(scoring.targets)
        return Plan(
            self.number,
            tuple(self.rows),
            tuple(self.copies),
            tuple(self._logit_tokens),
            tuple(samplings),
            tuple(scorings),
            self._draw_count,
            sample,
        )
