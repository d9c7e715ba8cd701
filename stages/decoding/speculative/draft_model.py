"""Drafts from a second model, in steps of its own and with a cache of its own.

The draft model computes a sequence's tokens only when it is about to draft, so it costs nothing while it is
not used. It draws with the model's random numbers, which makes the two agree far more often.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import repeat

from ....models.cache.groups import CacheGroup
from ....models.step.limits import BLOCK_TOKENS, StepLimits, blocks_for
from ...cache import BlockTables, CacheManager, PendingFrees, release
from ...messages import Proposed
from ...scheduler.job import Job, Sequence
from ...step.builder import PlanBuilder
from ...step.plan import Draw, Plan
from .budget import Acceptance, DraftBudget
from .drafter import draftable, load_of, verdicts
from .planner import SpeculativeJob

_PRIOR = 0.7
_MEMORY = 1000  # Tokens in which the engine's acceptance goes back to the prior.
_OWN_MEMORY = 100  # And in which a sequence's goes back to the engine's.
_USUAL_OUTPUT = 64  # A sequence is expected to go on for this long, or for as long again.


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftModel:
    limits: StepLimits
    groups: Collection[CacheGroup]
    vocab_size: int
    cost: float  # Of a step, beside the model's.
    # An MTP layer takes the model's hidden state at each position, with the token after it.
    reads_hidden_states: bool


@dataclass(slots=True, eq=False)
class _Shadow:
    """A sequence as the draft model has it."""

    job: SpeculativeJob
    sequence: Sequence
    acceptance: Acceptance
    tables: BlockTables | None = None
    computed: int = 0  # Positions in its cache, of the prompt, the output and the drafts.
    seen: int = 0  # The output's length when the drafts were begun.
    drafts: list[int] = field(default_factory=list)
    wanted: int = 0

    @property
    def known(self) -> int:
        return len(self.job.request.prompt) + len(self.sequence.output)


class ModelDrafter:
    def __init__(self, pace: DraftBudget, model: DraftModel) -> None:
        self.cache = CacheManager(list(model.groups), model.limits.tokens)
        self._pace = pace
        self._model = model
        self._shift = int(model.reads_hidden_states)
        self._overall = Acceptance(_PRIOR)
        self._shadows: dict[Sequence, _Shadow] = {}
        self._drafting: dict[tuple[object, int], _Shadow] = {}  # In this round, by request and index.
        self._returned: PendingFrees = []

    def waits(self, jobs: Collection[Job]) -> bool:
        return bool(self._drafting or self._choose(jobs))

    def prepare(self, jobs: Collection[Job], number: int) -> Plan | None:
        release(self._returned)
        self._forget_the_ended(jobs)
        self._drafting = self._drafting or self._choose(jobs)
        step = PlanBuilder(number, self._model.limits, self.cache.pools)
        for shadow in self._drafting.values():
            if len(shadow.drafts) < shadow.wanted and step.room:
                self._plan(step, shadow)
        self._returned = step.cache_ops.returned
        if step.rows:
            return step.finish(drafting=True)
        for shadow in self._drafting.values():
            shadow.job.drafts[shadow.sequence] = shadow.drafts.copy()
        self._drafting = {}
        return None

    def settle(self, proposed: Proposed) -> None:
        shadow = self._drafting[proposed.request, proposed.sequence]
        if proposed.token < self._model.vocab_size:
            shadow.drafts.append(proposed.token)
        else:
            shadow.wanted = 0

    def _choose(self, jobs: Collection[Job]) -> dict[tuple[object, int], _Shadow]:
        """Who drafts, and how far. All share the draft model's steps, so the batch decides first."""
        load = load_of(jobs)
        if not self._pace.depth(repeat(1.0), load, self._model.cost)[0]:
            return {}
        shadows = [self._follow(job, each) for job, each in draftable(jobs) if not job.request.spans]
        mean = sum(shadow.acceptance.rate for shadow in shadows) / load
        depth, saving = self._pace.depth(repeat(mean), load, self._model.cost)
        chosen: dict[tuple[object, int], _Shadow] = {}
        for shadow in shadows if depth else ():
            room = min(shadow.job.room_for_drafts(shadow.sequence), self._model.limits.context - shadow.known)
            shadow.wanted = min(depth, room, self._pace.depth(repeat(shadow.acceptance.rate), load)[0])
            # Catching up has to pay for itself. Both sides are in tokens of a long prompt.
            ahead = min(room, max(_USUAL_OUTPUT, len(shadow.sequence.output)))
            gain = saving * ahead * (self._pace.free_rows + load) / load
            if shadow.wanted > 0 and (shadow.known - shadow.computed - 2) * self._model.cost < gain:
                chosen[shadow.job.request, shadow.sequence.index] = shadow
        return chosen

    def _follow(self, job: SpeculativeJob, sequence: Sequence) -> _Shadow:
        """Learns from the tokens that have come since, and forgets the drafts that they disprove."""
        if sequence not in self._shadows:
            self._shadows[sequence] = _Shadow(job, sequence, Acceptance(self._overall.rate))
        shadow = self._shadows[sequence]
        if new := sequence.output[shadow.seen :]:
            results = list(verdicts(shadow.drafts, new))
            for right in results:
                shadow.acceptance.observe(right)
                self._overall.observe(right)
            if not results:
                self._overall.relax(_PRIOR, len(new) / _MEMORY)
                shadow.acceptance.relax(self._overall.rate, len(new) / _OWN_MEMORY)
            # An MTP layer computed its drafts from hidden states of its own, and now has the model's.
            kept = -1 if self._shift else sum(results)
            shadow.computed = min(shadow.computed, shadow.known - len(new) + kept, shadow.known - 1)
            shadow.seen, shadow.drafts = len(sequence.output), []
        return shadow

    def _plan(self, step: PlanBuilder, shadow: _Shadow) -> None:
        request, sequence = shadow.job.request, shadow.sequence
        keys = request.hashes.blocks if request.hashes and not self._shift else ()
        if not shadow.tables:
            reusable = keys[: (len(request.prompt) - 1) // BLOCK_TOKENS]
            if not (started := self.cache.start(reusable, shadow.known, [shadow.wanted], 0, step.number)):
                return
            shadow.tables, shadow.computed = started
        start, length = shadow.computed, shadow.known + len(shadow.drafts) - self._shift
        end = min(length, start + step.room)
        tokens = _slice(
            (request.prompt, sequence.output, shadow.drafts), start + self._shift, end + self._shift
        )
        if not step.add_row(
            shadow.tables, start, tuple(min(each, self._model.vocab_size - 1) for each in tokens)
        ):
            return
        if self._shift:
            step.add_table(
                (-1,) * blocks_for(end) if shadow.drafts else sequence.tables.blocks()[0][: blocks_for(end)]
            )
        shadow.computed = end
        for index in range(start // BLOCK_TOKENS, min(end // BLOCK_TOKENS, len(keys))):
            shadow.tables.publish(index, keys[index])
        shadow.tables.trim(step.cache_ops, min(end, shadow.known - 1))
        if end == length:
            position = len(sequence.output) + len(shadow.drafts)
            step.add_draw(request, Draw(sequence.index, position, step.add_logit_row()))

    def _forget_the_ended(self, jobs: Collection[Job]) -> None:
        """And the preempted."""
        live = {each for job in jobs if not job.prompt_left for each in job.sequences.values()}
        for sequence in self._shadows.keys() - live:
            if tables := self._shadows.pop(sequence).tables:
                release(tables.leave())
        self._drafting = {key: each for key, each in self._drafting.items() if each.sequence in live}


def _slice(parts: tuple[tuple[int, ...] | list[int], ...], start: int, end: int) -> list[int]:
    """Of the parts as if they were joined."""
    tokens: list[int] = []
    for part in parts:
        tokens += part[max(0, start) : max(0, end)]
        start, end = start - len(part), end - len(part)
    return tokens
