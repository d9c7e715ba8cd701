"""`SyncEngine` and `generate_many` against one awaited `generate` at a time."""

import asyncio
import inspect
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

import anyio
import pytest

from headrace.pipeline import Engine, EngineClosed, HeadraceError, InvalidRequest, LoadError, SyncEngine
from headrace.pipeline.portal import Portal
from support.checkpoints import random_tokens
from support.commands import PATIENCE
from support.steering import Script
from support.waiting import until

PROMPTS = ["A weir", [{"role": "user", "content": "Hi"}], *(random_tokens(9, seed) for seed in range(6))]
OPTIONS = {"max_new_tokens": 6, "seed": 0}
SLOTS = 3


@pytest.fixture
def blocking(tiny):
    with SyncEngine.open(tiny, kv_cache_tokens=4096, max_requests=SLOTS) as engine:
        yield engine


class Held(Script):
    """Calls a function in the first step, and holds the engine there until its `with` block is left."""

    def __init__(self, reached):
        super().__init__([1])
        self._reached, self._left = [reached], threading.Event()

    def __enter__(self):
        return {"max_new_tokens": 1000, "logits_processors": [self]}

    def __exit__(self, *error):
        self._left.set()

    def apply(self, states, logits):
        if self._reached:
            self._reached.pop()()
        self._left.wait()
        super().apply(states, logits)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def streamed(engine, prompt, **options):
    with engine.stream(prompt, **options) as updates:
        text = "".join(update.text for update in updates)
        result = updates.result()
        assert (text, updates.request_id) == (result.sequences[0].text, result.request_id)
        return result


def idle(engine):
    stats = engine.stats()
    return (stats.requests_running, stats.requests_waiting, stats.blocks_used) == (0, 0, 0)


def test_it_has_every_call_of_the_engine():
    for name, method in inspect.getmembers(Engine, inspect.isroutine):
        if not name.startswith("_"):
            parameters = inspect.signature(getattr(SyncEngine, name)).parameters
            assert parameters == inspect.signature(method).parameters


async def test_every_way_to_call_gives_the_same_answers(engine, blocking):
    """The test's own loop is running, as a notebook's is."""
    expected = [(await engine.generate(prompt, **OPTIONS)).sequences for prompt in PROMPTS]
    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        ways = [
            await engine.generate_many(PROMPTS, **OPTIONS),
            blocking.generate_many(PROMPTS, **OPTIONS),
            threads.map(lambda prompt: blocking.generate(prompt, **OPTIONS), PROMPTS),
            threads.map(lambda prompt: streamed(blocking, prompt, **OPTIONS), PROMPTS),
        ]
    for results in ways:
        assert [result.sequences for result in results] == expected
    assert blocking.tokenize("A weir") == await engine.tokenize("A weir")
    assert [blocking.set_catalog("shop", ["a", "b"])] == blocking.catalogs()
    assert blocking.generate_many([]) == []


def test_the_bar_is_shown_only_when_asked_for(blocking, capsys):
    blocking.generate_many(PROMPTS, **OPTIONS)
    assert capsys.readouterr() == ("", "")
    blocking.generate_many(PROMPTS, progress=True, **OPTIONS)
    printed = capsys.readouterr()
    assert (printed.out, f"{len(PROMPTS)}/{len(PROMPTS)}" in printed.err) == ("", True)


async def test_a_bad_prompt_is_named_and_aborts_the_others(blocking):
    with Held(lambda: None) as options, pytest.raises(InvalidRequest, match=r"(?s)empty.*prompts\[2\]"):
        blocking.generate_many(["A", "B", "", "C"], **options)
    await until(lambda: idle(blocking))
    assert "finished" not in +Counter(blocking.stats().requests_ended)


@pytest.mark.parametrize(
    "call",
    [
        SyncEngine.generate,
        streamed,
        lambda engine, prompt, **more: engine.generate_many([prompt] * 9, **more),
    ],
)
def test_ctrl_c_returns_within_the_step_and_leaves_no_request(blocking, call):
    with Held(press_ctrl_c) as options, pytest.raises(KeyboardInterrupt):
        call(blocking, "A weir", **options)
    asyncio.run(until(lambda: idle(blocking)))
    assert "finished" not in +Counter(blocking.stats().requests_ended)
    assert blocking.generate("A weir", ignore_eos=True, **OPTIONS).usage.output_tokens == 6


def test_what_is_entered_despite_an_interrupt_is_left():
    left = []

    @asynccontextmanager
    async def entering():
        press_ctrl_c()
        with suppress(asyncio.CancelledError):  # It is as if the cancellation came too late.
            await anyio.sleep_forever()
        yield
        left.append(True)

    with Portal.open() as portal:
        with pytest.raises(KeyboardInterrupt), portal.entered(entering()):
            pytest.fail("the block ran")
        assert left


def test_closing_answers_other_threads_and_ends_its_own(tiny):
    before, reached = set(threading.enumerate()), threading.Event()
    engine = SyncEngine.open(tiny, kv_cache_tokens=4096)
    with ThreadPoolExecutor(3) as threads, engine.stream("A", max_new_tokens=1) as outliving:
        with Held(reached.set) as options:
            calls = [threads.submit(call, engine, "A", **options) for call in (SyncEngine.generate, streamed)]
            assert reached.wait(PATIENCE)
            closing = threads.submit(engine.close)
            assert [type(call.exception(PATIENCE)) for call in calls] == [EngineClosed] * 2
        closing.result()
        for call in (engine.stats, outliving.result, lambda: streamed(engine, "A")):
            with pytest.raises(EngineClosed):
                call()
    engine.close()
    with pytest.raises(LoadError, match="threads"):
        SyncEngine.open(tiny, threads=0)
    assert set(threading.enumerate()) <= before


def test_a_call_from_its_own_thread_is_refused(blocking):
    async def on_the_loop():
        blocking.stats()

    with pytest.raises(HeadraceError, match="own thread"):
        blocking._portal.call(on_the_loop)


FORGETFUL_SCRIPT = """
import os, sys, warnings
from headrace.pipeline import HeadraceError, SyncEngine

engine = SyncEngine.open(sys.argv[1], kv_cache_tokens=64)
warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of a fork beside threads.
if not os.fork():
    try:
        engine.generate("Hi")
    except HeadraceError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
stream = engine.stream("Hi", max_new_tokens=40)
next(stream.__enter__())
"""


def test_a_script_that_forks_and_never_closes_still_ends(tiny):
    run = subprocess.run([sys.executable, "-c", FORGETFUL_SCRIPT, tiny], capture_output=True, text=True)
    assert (run.returncode, run.stderr, "fork" in run.stdout) == (0, "", True)
