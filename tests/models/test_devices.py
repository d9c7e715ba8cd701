"""The host's limits, and the CPU as a device."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

from headrace.models.devices import host
from headrace.models.devices.cpu import CpuDevice

GB = 1 << 30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight cores and 64 GB free, with 1 GB in this process. Call it with the control groups' files."""
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=GB))

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


V2 = {"membership": "0::/pod/box"}
V1 = {"membership": "4:memory:/pod/box\n3:cpu,cpuacct:/pod/box\n1:name=systemd:/pod/box"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (V2 | {"pod/box/cpu.max": "max 100000"}, 8),
        (V2 | {"pod/box/cpu.max": "250000 100000"}, 2),
        (V2 | {"pod/box/cpu.max": "10000 100000"}, 1),
        (V2 | {"pod/box/cpu.max": "3200000 100000"}, 8),
        (V2 | {"pod/box/cpu.max": "600000 100000", "pod/cpu.max": "150000 50000"}, 3),
        (V2 | {"pod/other/cpu.max": "100000 100000"}, 8),
        ({"membership": "0::/", "cpu.max": "400000 100000"}, 4),
        (V1 | {"cpu/pod/cpu.cfs_quota_us": -1, "cpu/pod/cpu.cfs_period_us": 100000}, 8),
        # A container sees its own group at the root of the mount.
        (V1 | {"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}, 3),
    ],
)
def test_cores_are_the_least_of_affinity_and_quotas(machine, files, cores):
    machine(files)
    assert host.usable_cores() == cores


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 64),
        (V2 | {"pod/box/memory.max": "max"}, 64),
        (V2 | {"pod/box/memory.max": 4 * GB}, 3),
        (V2 | {"pod/box/memory.max": 100 * GB}, 64),
        (V2 | {"pod/box/memory.max": 8 * GB, "pod/memory.max": 3 * GB}, 2),
        (V2 | {"pod/box/memory.max": GB // 2}, 0),
        (V1 | {"memory/pod/box/memory.limit_in_bytes": 2**63 - 4096}, 64),
        (V1 | {"memory/pod/box/memory.limit_in_bytes": 4 * GB}, 3),
    ],
)
def test_free_memory_is_the_least_that_any_limit_leaves(machine, files, free):
    machine(files)
    assert host.free_memory() == free * GB


@pytest.fixture
def device():
    device = CpuDevice(torch_threads=3)
    yield device
    device.close()


async def test_work_runs_in_order_and_a_failure_reaches_only_its_own_fence(device):
    gate = threading.Event()
    first = device.compute(gate.wait)
    failing = device.compute(lambda: 1 / 0)
    last = device.compute(lambda: [first.value()])
    gate.set()
    assert await last.wait() == [True]
    with pytest.raises(ZeroDivisionError):
        await failing.wait()


async def test_the_compute_threads_torch_settings_are_its_own():
    def settings():
        return torch.get_num_threads(), torch.is_grad_enabled()

    threads, grad = settings()
    device = CpuDevice(torch_threads=threads + 1)
    try:
        assert await device.compute(settings).wait() == (threads + 1, False)
        with ThreadPoolExecutor(1) as fresh:
            assert fresh.submit(settings).result() == (threads, True)
        assert settings() == (threads, grad)
    finally:
        device.close()
