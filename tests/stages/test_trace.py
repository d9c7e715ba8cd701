from itertools import pairwise
from pathlib import Path

import pytest

from headrace.models.errors import LoadError
from headrace.pipeline import Engine
from support.sameness import until_idle
from support.streams import LateDriver, stand_in_for_cuda
from support.traces import end, lanes_of

SETTINGS = {"device": "cpu", "kv_cache_tokens": 1024, "threads": 1, "max_step_rows": 4}
OPTIONS = {"temperature": 0, "max_new_tokens": 9, "ignore_eos": True}


@pytest.mark.parametrize("device", ["cpu", "stand-in for cuda"])
async def test_every_step_is_in_every_lane_in_causal_order(tiny, engine, tmp_path, monkeypatch, device):
    untraced = await engine.generate("Hello", **OPTIONS)
    if device != "cpu":
        stand_in_for_cuda(monkeypatch, LateDriver(seed=3))
    async with Engine.open(tiny, trace=str(tmp_path / "trace.json"), **SETTINGS) as traced:
        assert (await traced.generate("Hello", **OPTIONS)).sequences == untraced.sequences
        stages = (await until_idle(traced)).stages
    lanes = lanes_of((tmp_path / "trace.json").read_text())

    steps = stages["scheduler"].steps
    streams = {"copy stream": 2 * steps, "compute stream": 2 * steps, "return stream": steps}
    assert {lane: len(spans) for lane, spans in lanes.items()} == dict.fromkeys(stages, steps) | streams
    for spans in lanes.values():
        assert all(one["ts"] <= end(one) <= later["ts"] for one, later in pairwise(spans))
    computed = lanes["compute stream"]
    assert [span["name"] for span in computed] == ["forward", "sample"] * steps
    for step in range(steps):
        assert end(computed[2 * step]) <= computed[2 * step + 1]["ts"] <= lanes["return stream"][step]["ts"]
        assert computed[2 * step + 1]["ts"] <= end(lanes["dispatcher"][step])


async def test_the_file_of_a_running_engine_lacks_only_its_bracket(tiny, tmp_path):
    async with Engine.open(tiny, trace=tmp_path / "trace.json", **SETTINGS) as engine:
        await engine.generate("Hello", **OPTIONS)
        steps = (await until_idle(engine)).stages["dispatcher"].steps
        lanes = lanes_of((tmp_path / "trace.json").read_text() + "]")
    assert len(lanes["dispatcher"]) == steps


async def test_a_file_that_cannot_be_made_is_refused(tiny, tmp_path):
    with pytest.raises(LoadError, match="cannot write the trace"):
        async with Engine.open(tiny, trace=tmp_path / "missing" / "trace.json"):
            pass


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
async def test_a_full_disk_ends_the_trace_and_fails_no_request(tiny):
    with pytest.warns(RuntimeWarning, match="ends here"):
        async with Engine.open(tiny, trace="/dev/full", **SETTINGS) as engine:
            assert (await engine.generate("Hello", **OPTIONS)).usage.output_tokens == 9
