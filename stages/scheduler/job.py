"""A request's state in the scheduler: one prompt, computed once, and the sequences that continue it.

One rule covers prefill, chunks, decode and recomputation: computed positions catch up with known ones.

Blocks enter the prefix cache when the step that fills them is planned. A plan is never withdrawn, steps
run in order, and a step writes before it attends, so whoever finds such a block reads it complete.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ...models.step.limits import BLOCK_TOKENS
from ...models.step.row import spans_within
from ..cache import BlockTables, CacheManager, PendingFrees, release
from ..messages import Drawn, Outcome
from ..requests.request import Request
from ..step.builder import PlanBuilder
from ..step.plan import Draw


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    index: int
    output: list[int] = field(default_factory=list)  # Settled tokens.
    in_flight: int = 0  # Tokens that are planned but not settled.
    last_sample: int = 0  # Which of its step's samples is the newest of those.
    computed: int = 0  # Output tokens whose keys and values are planned.
    tables: BlockTables = field(default_factory=BlockTables)
    keys: list[bytes] = field(default_factory=list)  # Published, from the end of the prompt's full blocks.

    @property
    def planned(self) -> int:
        return len(self.output) + self.in_flight


class Job:
    def __init__(self, request: Request, cache: CacheManager) -> None:
        self.request = request
        self.sequences = {index: Sequence(index, [*output]) for index, output in request.unfinished().items()}
        self.last_step = -1  # The newest step that has a row of this job.
        # What the prefix cache gave when the job first started.
        self.cached_tokens = 0 if request.resume.started else None
        self.received: tuple[bytes, ...] = ()  # The keys under which a parcel has left its prompt.
        self._cache = cache
        self._computed = 0  # Prompt positions that are planned or reused.
        self._tables = BlockTables()  # The prompt's, until its sequences fork from them.
        self._keys = request.hashes.blocks if request.hashes else ()
        # Positions before this one need no logits. It starts at 0 if the prompt is to be scored.
        self._scored = 0 if request.config.prompt_logprobs else len(request.prompt) - 1

    @property
    def undecided(self) -> bool:
        """Whether its next rows depend on a step in flight. Other jobs then wait too, to share their step."""
        return False

    @property
    def prompt_left(self) -> int:
        return len(self.request.prompt) - self._computed

    def start(self, running: int, number: int) -> bool:
        """Takes the prompt's blocks, if all known tokens fit beside so many running jobs."""
        keys = self.received or self._keys[: self._scored // BLOCK_TOKENS]
        lengths = [min(each.planned + 1, self.request.max_new_tokens) for each in self.sequences.values()]
        if not (started := self._cache.start(keys, len(self.request.prompt), lengths, running, number)):
            return False
        self._tables, self._computed = started
        if self.cached_tokens is None:
            self.cached_tokens = self._computed
            self.request.recipient.started(self._computed)
        return True

    def rows_wanted(self) -> int:
        return 1 if self.prompt_left else len(self._behind())

    def plan(self, step: PlanBuilder, rows: int) -> None:
        """Adds up to `rows` rows to the step."""
        before = len(step.rows)
        if self.prompt_left:
            self._plan_prompt(step)
        else:
            self._plan_outputs(step, self._behind()[:rows])
        if len(step.rows) > before:
            self.last_step = step.number

    def settle(self, outcome: Outcome) -> PendingFrees:
        """Records a sampled token. Returns the blocks that the job no longer needs."""
        assert isinstance(outcome, Drawn)
        sequence = self.sequences[outcome.sequence]
        sequence.output.append(outcome.token)
        sequence.in_flight -= 1
        self._publish_output(sequence)
        return self.sequences.pop(sequence.index).tables.leave() if outcome.finished else []

    def stop(self) -> PendingFrees:
        """Gives up every block. If the job starts again, it computes what is no longer cached."""
        returned, self._computed = self._tables.leave(), 0
        for sequence in self.sequences.values():
            returned += sequence.tables.leave()
            sequence.keys, sequence.computed = [], 0
        return returned

    def _behind(self) -> list[Sequence]:
        """The sequences that want a row."""
        most = self.request.max_new_tokens
        return [each for each in self.sequences.values() if each.computed < each.planned < most]

    def _cut(self, start: int, end: int) -> int:
        """Where a chunk of the prompt ends."""
        return self._tables.cut(start, end) if self._keys else end

    def _plan_prompt(self, step: PlanBuilder) -> None:
        prompt, start = self.request.prompt, self._computed
        unborn = [sequence for sequence in self.sequences.values() if not sequence.planned]
        end = self._cut(start, min(start + step.room, len(prompt) - (len(unborn) > step.draws_left)))
        spans = spans_within(self.request.spans, start, end) if end > start else ()
        if end <= start or not step.add_row(self._tables, start, prompt[start:end], spans):
            return
        self._computed = end
        for index in range(start // BLOCK_TOKENS, min(end // BLOCK_TOKENS, len(self._keys))):
            self._tables.publish(index, self._keys[index])
        self._tables.trim(step.cache_ops, end)
        if self._scored < (scored := min(end, len(prompt) - 1)):
            step.add_scoring(self.request, self._scored, scored)
            self._scored = scored
        if end == len(prompt):
            for sequence in self.sequences.values():
                sequence.tables = self._tables.fork()
            release(self._tables.leave())  # The sequences hold them all, so nothing is freed.
            if unborn:
                self._plan_draws(step, unborn)
                if self.request.config.return_hidden_states:
                    step.add_readout(self.request)

    def _plan_outputs(self, step: PlanBuilder, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._plan_output(step, sequence)

    def _plan_output(self, step: PlanBuilder, sequence: Sequence) -> None:
        start, end = sequence.computed, min(sequence.planned, sequence.computed + step.room)
        token_ids = sequence.output[start:end]
        if end > len(sequence.output):
            token_ids.append(~sequence.last_sample)
        if end > start and self._add_output_row(step, sequence, token_ids) and end == sequence.planned:
            self._plan_draws(step, [sequence])

    def _add_output_row(
        self, step: PlanBuilder, sequence: Sequence, token_ids: list[int], drafts: Iterable[int] = ()
    ) -> bool:
        """False if the cache has no blocks for it. Drafts do not count as computed."""
        start = len(self.request.prompt) + sequence.computed
        if not step.add_row(sequence.tables, start, (*token_ids, *drafts)):
            return False
        sequence.computed += len(token_ids)
        self._publish_output(sequence)
        sequence.tables.trim(step.cache_ops, start + len(token_ids))
        return True

    def _plan_draws(self, step: PlanBuilder, sequences: list[Sequence]) -> None:
        logit_row = step.add_logit_row()
        for sequence in sequences:
            sequence.last_sample = step.add_draw(
                self.request, Draw(sequence.index, sequence.planned, logit_row)
            )
            sequence.in_flight += 1

    def _publish_output(self, sequence: Sequence) -> None:
        """Offers the sequence's full blocks to the prefix cache, once their tokens are known."""
        if not (keys := self.request.hashes):
            return
        known = len(self.request.prompt) + min(sequence.computed, len(sequence.output))
        for index in range(len(keys.blocks) + len(sequence.keys), known // BLOCK_TOKENS):
            sequence.keys.append(keys.next_key(sequence.keys, sequence.output))
            sequence.tables.publish(index, sequence.keys[-1])
