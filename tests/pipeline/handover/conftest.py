import asyncio

import pytest

from headrace.pipeline import Engine
from headrace.pipeline.handover import blocks, messages
from support.handover import SETTINGS, calls_of_each_kind, stock
from support.sameness import Answer


@pytest.fixture
def small_pieces(monkeypatch):
    """The tiny model's blocks, vectors and catalogs then take several, as a real one's do."""
    monkeypatch.setattr(blocks, "PIECE_BYTES", 13_000)
    monkeypatch.setattr(messages, "PIECE_BYTES", 1001)


@pytest.fixture(scope="session")
def answers(tiny):
    """What one engine answers to the call of each kind."""

    async def ask():
        async with Engine.open(tiny, **SETTINGS) as engine:
            await stock(engine)
            return {kind: Answer.of(await call.on(engine)) for kind, call in calls_of_each_kind().items()}

    return asyncio.run(ask())
