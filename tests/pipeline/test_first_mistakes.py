"""A newcomer's mistakes get an error that says what to write."""

import ast
import inspect

import pytest

from headrace.pipeline import Engine, InvalidRequest, SyncEngine

OPEN = "async with Engine.open(…) as engine"
STREAM = "async with engine.stream(…) as updates"
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def blocking(tiny):
    with SyncEngine.open(tiny, kv_cache_tokens=64) as engine:
        yield engine


@pytest.mark.parametrize(
    ("mistake", "kind", "advice"),
    [
        ("await Engine.open('model')", TypeError, OPEN),
        ("Engine.open('model').generate('Hi')", AttributeError, OPEN),
        ("with Engine.open('model'): pass", TypeError, "SyncEngine.open(…)"),
        ("await engine.stream('Hi')", TypeError, STREAM),
        ("async for update in engine.stream('Hi'): pass", TypeError, STREAM),
        ("for update in engine.stream('Hi'): pass", TypeError, STREAM),
        ("for update in blocking.stream('Hi'): pass", TypeError, "`with engine.stream(…) as updates"),
        ("async with blocking.stream('Hi'): pass", TypeError, "`with engine.stream(…) as updates"),
        ("blocking.generate(['Hi', 'Ho'])", InvalidRequest, "generate_many(prompts)"),
        ("blocking.generate([CHAT, CHAT])", InvalidRequest, "generate_many(prompts)"),
        ("blocking.generate_many('Hi')", InvalidRequest, "generate(prompt)"),
        ("blocking.generate_many([1, 2])", InvalidRequest, "generate(prompt)"),
        ("blocking.generate_many(CHAT)", InvalidRequest, "generate(prompt)"),
        ("blocking.generate_many(iter(['Hi']))", InvalidRequest, "a list of prompts"),
        ("blocking.generate_many(['Hi'], progress=print)", InvalidRequest, "True"),
    ],
)
async def test_the_error_says_what_to_write(blocking, mistake, kind, advice):
    names = {"Engine": Engine, "engine": blocking._engine, "blocking": blocking, "CHAT": CHAT}

    async def run():
        ran = eval(compile(mistake, "<cell>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        if inspect.iscoroutine(ran):
            await ran

    with pytest.raises(kind) as caught:
        await run()
    assert advice in str(caught.value)
