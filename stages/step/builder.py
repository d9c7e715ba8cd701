"""A plan in the making, with what is left of the step's budgets."""

from dataclasses import replace

from ...models.step.limits import StepLimits
from ...models.step.records import SAMPLE_WORDS, candidate_samples, samples_for
from ...models.step.row import Row, Span
from ..cache import BlockPool, BlockTables, CacheOps
from ..decoding.beam.beam import Beam
from ..requests.request import Request
from .plan import Draw, Plan, Readout, Sampling, Scoring, Selection


class PlanBuilder:
    def __init__(self, number: int, limits: StepLimits, pools: list[BlockPool]) -> None:
        self.number = number
        self.rows: list[Row] = []
        self.cache_ops = CacheOps(number)
        self.starved = False  # Some row had to be left out for want of a block.
        self.token_count = 0
        self.drafted = 0  # Each draft takes a row of logits.
        self._limits = limits
        self._pools = pools
        self._logit_tokens: list[int] = []
        self._draws: dict[Request, list[Draw]] = {}
        self._draw_count = 0
        self._selections: dict[Request, tuple[tuple[Beam, ...], int]] = {}
        self._readouts: dict[Request, int] = {}
        self._other_samples = 0  # Taken by candidates and readouts.
        self._scorings: list[Scoring] = []

    @property
    def room(self) -> int:
        """How many tokens another row may have."""
        return self._limits.tokens - self.token_count if self._rows_left > 0 else 0

    @property
    def _rows_left(self) -> int:
        return self._limits.rows - len(self.rows) - self.drafted

    @property
    def draws_left(self) -> int:
        """The samples that a fan-out or candidates may take, beside a readout and later rows."""
        taken = self._draw_count + self._other_samples + samples_for(self._limits.hidden)
        return self._limits.draws - taken - (self._rows_left - 1)

    def add_row(
        self, tables: BlockTables, start: int, token_ids: tuple[int, ...], spans: tuple[Span, ...] = ()
    ) -> bool:
        """Adds nothing if the cache has no blocks for it."""
        if not (blocks := tables.extend(self.cache_ops, start, start + len(token_ids))):
            self.starved = True
            return False
        self.rows.append(Row(start, token_ids, blocks, spans))
        self.token_count += len(token_ids)
        return True

    def add_table(self, blocks: tuple[int, ...]) -> None:
        """Gives the last row one more table, of a cache that it only reads."""
        self.rows[-1] = replace(self.rows[-1], tables=(*self.rows[-1].tables, blocks))

    @property
    def room_for_drafts(self) -> int:
        return max(0, min(self.room, self._rows_left) - 1)

    def add_logit_row(self, before_last: int = 0) -> int:
        """Asks for the logits of the last row's last token, or of one so far before it."""
        self._logit_tokens.append(self.token_count - 1 - before_last)
        return len(self._logit_tokens) - 1

    def add_draw(self, request: Request, draw: Draw) -> int:
        """Returns the index of its sample. A request's draws have to be added one after another."""
        self._draws.setdefault(request, []).append(draw)
        self._draw_count += 1
        self.drafted += draw.draft is not None
        return self._draw_count - 1

    def add_selection(self, request: Request, beams: tuple[Beam, ...], candidates: int) -> None:
        """Makes the request's draws a slice of these beams."""
        if request not in self._selections:
            self._selections[request] = beams, candidates
            self._other_samples += candidate_samples(candidates)

    def add_readout(self, request: Request) -> None:
        """Returns the hidden state of the last row's last token."""
        self._readouts[request] = self.token_count - 1
        self._other_samples += samples_for(self._limits.hidden)

    def add_scoring(self, request: Request, start: int, end: int) -> None:
        """Scores the prompt tokens that follow the last row's positions from `start` to `end`."""
        row = self.rows[-1]
        first_token = self.token_count - len(row.token_ids) + start - row.start
        self._scorings.append(Scoring(request, request.prompt[start + 1 : end + 1], first_token, 0))

    def finish(self, *, drafting: bool = False) -> Plan:
        samplings, selections, scorings, readouts = [], [], [], []
        first, sample = 0, self._draw_count
        for request, draws in self._draws.items():
            if request in self._selections:
                beams, candidates = self._selections[request]
                selections.append(Selection(request, tuple(draws), first, beams, candidates, sample))
                sample += candidate_samples(candidates)
            else:
                processed = bool(request.processors) and not drafting
                samplings.append(Sampling(request, tuple(draws), first, processed=processed))
            first += len(draws)
        for scoring in self._scorings:
            scorings.append(replace(scoring, first_sample=sample))
            sample += len(scoring.targets)
        for request, token in self._readouts.items():
            start = sample * SAMPLE_WORDS
            readouts.append(Readout(request, token, slice(start, start + self._limits.hidden)))
            sample += samples_for(self._limits.hidden)
        copies = [tuple(self.cache_ops.copies.get(pool, ())) for pool in self._pools]
        return Plan(
            self.number,
            tuple(self.rows),
            (*copies, *[()] * (self._limits.groups - len(copies))),
            tuple(self._logit_tokens),
            tuple(samplings),
            tuple(selections),
            tuple(scorings),
            tuple(readouts),
            self._draw_count,
            sample,
            drafting,
        )
