"""Submits, cancels and preempts wherever the steps in flight happen to be, on the real stages and model."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack
from itertools import dropwhile

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from headrace.pipeline import RequestFailed
from headrace.pipeline.settings import Settings
from headrace.pipeline.startup import sizing
from headrace.pipeline.startup.loading import load
from headrace.stages.cache import recurrent
from support.checkpoints import MIXED_WINDOWS, random_model, random_tokens, save
from support.processors import AtPosition, raising
from support.sameness import Call
from support.stepping import Stepper

SHARED = random_tokens(48)
CALLS = [
    Call(SHARED[:1], temperature=0, max_new_tokens=3),
    Call(SHARED[:15], seed=1, max_new_tokens=20, num_return_sequences=3, frequency_penalty=1.0),
    Call(SHARED[:32], seed=2, max_new_tokens=18),
    Call(SHARED[:37], seed=3, max_new_tokens=9, num_return_sequences=5, stop_token_ids=range(60)),
    Call(SHARED, seed=4, max_new_tokens=2, prompt_logprobs=True),
    Call(SHARED[:30], num_beams=4, num_return_sequences=2, max_new_tokens=6),
    Call(SHARED[:20], max_new_tokens=0, prompt_logprobs=True, seed=5),
    Call(random_tokens(62, 1), seed=6, max_new_tokens=6, reuse_cache=False),
    Call(SHARED[:17], seed=7, max_new_tokens=5, logits_processors=[AtPosition(2, raising(KeyError()))]),
]


class Cancelled(Exception):
    pass


class Traffic(RuleBasedStateMachine):
    def __init__(self, run, stepper, alone, seen):
        super().__init__()
        self.run, self.stepper, self.alone, self.seen = run, stepper, alone, seen
        self.scheduler = stepper.scheduler
        self.callers = {}

    def listening(self):
        return [caller for caller in self.callers if caller.listening]

    @rule(
        boundary=st.sampled_from(
            ["model_input_gatherer", "forward", "sampler_gatherer", "dispatcher", "scheduler"]
        )
    )
    def reach(self, boundary):
        self.stepper.plan()
        while not self.stepper.inboxes[boundary] and (ready := self.stepper.ready()):
            self.run(self.stepper.move(ready[0]))

    def note(self, event):
        self.seen.update((event, name) for name, inbox in self.stepper.inboxes.items() if inbox)

    @rule(indices=st.lists(st.integers(0, len(CALLS) - 1), min_size=1, max_size=3))
    def submit(self, indices):
        self.note("submit")
        for index in indices:
            self.callers[self.stepper.submit(CALLS[index])] = self.alone[index]

    @precondition(listening)
    @rule(data=st.data())
    def cancel(self, data):
        self.note("cancel")
        data.draw(st.sampled_from(self.listening())).fail(Cancelled())

    @precondition(lambda self: self.scheduler.queues.running)
    @rule()
    def preempt(self):
        self.note("preempt")
        self.scheduler.queues.preempt()

    @rule(choices=st.lists(st.integers(0, 5), min_size=1, max_size=12))
    def move_stages(self, choices):
        for choice in choices:
            ready = self.stepper.ready()
            if choice % (len(ready) + 1) == len(ready):
                self.stepper.plan()
            else:
                self.run(self.stepper.move(ready[choice % (len(ready) + 1)]))

    @rule(count=st.integers(1, 6))
    def run_steps(self, count):
        for _ in range(count):
            self.run(self.stepper.step())

    @invariant()
    def steps_in_flight_use_only_held_blocks(self):
        for name, inbox in self.stepper.inboxes.items():
            for message in inbox if name != "scheduler" else ():
                for row in getattr(message, "plan", message).rows:
                    for pool, table in zip(self.scheduler.cache.pools, row.tables, strict=True):
                        # A window's table has zeros where its blocks were.
                        assert all(map(pool.ref_count, dropwhile(lambda block: block == 0, table)))

    def teardown(self):
        self.run(self.stepper.drain())
        for pool in self.scheduler.cache.pools:
            assert pool.free == pool.total
            assert not any(map(pool.ref_count, range(pool.total)))
            assert sorted(pool.allocate(pool.total)) == list(range(pool.total))
        for caller, alone in self.callers.items():
            assert caller.is_released
            assert not caller.listening
            if isinstance(caller.error, Cancelled):
                assert caller.scores == alone.scores[: len(caller.scores)]
                for index, tokens in caller.tokens.items():
                    assert tokens == alone.tokens[index][: len(tokens)]
            else:
                assert type(caller.error) is type(alone.error)
                assert caller.scores == alone.scores
                assert (caller.tokens, caller.endings) == (alone.tokens, alone.endings)


@pytest.mark.parametrize(
    ("steps_in_flight", "examples", "model"),
    [(1, 30, {}), (2, 80, {}), (2, 80, MIXED_WINDOWS), (2, 50, {"model_type": "qwen3_5_text"})],
)
def test_every_block_ends_free_and_every_caller_answered(
    tmp_path, monkeypatch, steps_in_flight, examples, model
):
    # So that these short calls leave snapshots, and run out of states.
    monkeypatch.setattr(recurrent, "SNAPSHOT_TOKENS", 16)
    monkeypatch.setattr(sizing, "_STATES", range(7, 7))
    tiny = save(random_model(**model), tmp_path)
    tight = Settings(
        kv_cache_tokens=160, max_step_tokens=24, max_step_rows=4, steps_in_flight=steps_in_flight, threads=1
    )
    seen = Counter()
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        loaded = runner.run(stack.enter_async_context(load(str(tiny), tight, lambda *_: None)))
        run = runner.get_loop().run_until_complete
        try:
            alone = []
            for call in CALLS:
                stepper = Stepper(loaded, tight)
                alone.append(stepper.submit(call))
                run(stepper.drain())
            assert [type(caller.error) for caller in alone if caller.error] == [RequestFailed]

            run_state_machine_as_test(
                seed(0)(lambda: Traffic(run, Stepper(loaded, tight), alone, seen)),
                settings=settings(
                    max_examples=examples,
                    stateful_step_count=40,
                    deadline=None,
                    database=None,
                    suppress_health_check=list(HealthCheck),
                ),
            )
        finally:
            run(stack.aclose())
    if steps_in_flight == 2:
        events = ("submit", "cancel", "preempt")
        assert set(seen) == {(event, boundary) for event in events for boundary in stepper.inboxes}
