"""The engine on a system that lacks what only Linux has."""

import mmap
import os
import signal

import pytest

from headrace.models.devices import host
from headrace.pipeline import Engine
from headrace.pipeline.admission.grammars.sandbox import Sandbox
from support.checkpoints import EOS

OPTIONS = {"max_new_tokens": 4, "temperature": 0}


async def answer(folder):
    async with Engine.open(folder) as engine:
        return engine.info.threads, (await engine.generate("Hello", **OPTIONS)).sequences


async def test_answers_need_no_affinity_control_groups_or_huge_pages(tiny, tmp_path, monkeypatch):
    _, expected = await answer(tiny)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "absent")
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    assert await answer(tiny) == (3, expected)


async def test_a_kernel_may_refuse_huge_pages(tiny, monkeypatch):
    expected = await answer(tiny)
    monkeypatch.setattr(mmap, "MADV_HUGEPAGE", -1, raising=False)
    assert await answer(tiny) == expected


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGBUS, signal.SIGILL])
def test_any_systems_signal_for_a_stack_overflow_blames_the_grammar(number, tiny):
    sandbox = Sandbox({"tokenizer": (tiny / "tokenizer.json").read_text(), "eos_token": [EOS]})
    sandbox._process.send_signal(number)
    with pytest.raises(ValueError, match="too long a chain"):
        sandbox.lark('start: "ok"', "")
