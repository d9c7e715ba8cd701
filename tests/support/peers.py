"""Prefill and decode servers on loopback."""

import asyncio
import fcntl
import sys
import tempfile
import uuid
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from headrace.ops.grpc import Client
from headrace.ops.split.prefill import open_prefill, watching_peers
from support.commands import PATIENCE, launched
from support.handover import SETTINGS

KEY = "sesame"
_FLAGS = "--port", 0, "--grpc-port", 0, "--kv-cache-tokens", 16384, "--threads", 1, "--api-key", KEY
_HOLD_FILE = str(Path(tempfile.gettempdir(), "headrace-hold-{}"))
# This is the command with a dispatcher that `holding` can stop. The event loop goes on meanwhile.
_HOLDABLE = f"""
import asyncio, collections, contextlib, fcntl, os
from headrace.ops.cli import main
from headrace.stages.dispatcher import Dispatcher

dispatch, steps_by_hold = Dispatcher.__call__, collections.Counter()

async def dispatch_unless_held(self, step):
    with contextlib.suppress(FileNotFoundError), open({_HOLD_FILE!r}.format(os.getpid())) as file:
        hold = file.read()
        steps_by_hold[hold] += 1
        if steps_by_hold[hold] > 20:
            await asyncio.to_thread(fcntl.flock, file, fcntl.LOCK_SH)
    return await dispatch(self, step)

Dispatcher.__call__ = dispatch_unless_held
main()
"""


@contextmanager
def holding(decoder):
    """The decode server settles at most 20 more steps until the block ends, or calls what it is given."""
    path = Path(_HOLD_FILE.format(decoder.process.pid))
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(uuid.uuid4(), file=file, flush=True)  # The server counts each hold's steps apart.

        def release():
            path.unlink(missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_UN)

        try:
            yield release
        finally:
            release()


def address_of(server):
    return server.wait_for("grpc.listening")["address"]


def client_of(server):
    return Client.open(address_of(server), api_key=KEY)


@contextmanager
def split_servers(model, peers=1, *, prefill_flags=(), decode_flags=()):
    """A prefill server and its peers, all connected. They load side by side, and may log no traceback."""
    with ExitStack() as stack:
        flags, program = ["--role", "decode", *decode_flags], (sys.executable, "-c", _HOLDABLE)
        decoders = [
            stack.enter_context(launched(model, *_FLAGS, *flags, program=program)) for _ in range(peers)
        ]
        flags = [word for each in decoders for word in ("--decode-peer", address_of(each))]
        prefill = stack.enter_context(launched(model, *_FLAGS, "--role", "prefill", *flags, *prefill_flags))
        prefill.wait_for("server.ready")
        for each in decoders:
            prefill.wait_for("peer.connected", peer=address_of(each))
        yield prefill, *decoders
        for server in (prefill, *decoders):
            assert [each["exception"] for each in server.events() if "exception" in each] == []


@asynccontextmanager
async def embedded_prefill(model, *addresses, key=KEY, seconds=PATIENCE, **settings):
    """The prefill role in this process, which starts much sooner than a server."""
    async with (
        open_prefill(model, addresses, key, seconds, **SETTINGS | settings) as side,
        watching_peers(side),
    ):
        yield side.engine


def metrics_of(server):
    text = httpx.get(f"{server.url}/metrics", timeout=PATIENCE, trust_env=False).text
    return {
        "/".join([sample.name.removeprefix("headrace_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


async def logged(server, event, **fields):
    return await asyncio.to_thread(server.wait_for, event, **fields)


async def until_free(*servers):
    """Fails if one of them goes on holding a block."""
    async with asyncio.timeout(30):
        for server in servers:
            while (await asyncio.to_thread(metrics_of, server))["cache_blocks/used"]:
                pass
