"""Prefill and decode servers on loopback."""

import asyncio
from contextlib import ExitStack, asynccontextmanager, contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from headrace.ops.grpc import Client
from headrace.ops.server.front import Front
from headrace.ops.server.lifecycle import Lifecycle
from headrace.ops.split import PrefillRole
from headrace.pipeline import Engine
from support.commands import PATIENCE, launched
from support.handover import SETTINGS

KEY = "sesame"
_FLAGS = "--port", 0, "--grpc-port", 0, "--kv-cache-tokens", 16384, "--threads", 1, "--api-key", KEY


def address_of(server):
    return server.wait_for("grpc.listening")["address"]


def client_of(server):
    return Client.open(address_of(server), api_key=KEY)


@contextmanager
def split_servers(model, peers=1, *, prefill_flags=(), decode_flags=()):
    """A prefill server and its peers, all connected. They load side by side, and may log no traceback."""
    with ExitStack() as stack:
        flags = "--role", "decode", *decode_flags
        decoders = [stack.enter_context(launched(model, *_FLAGS, *flags)) for _ in range(peers)]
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
    role = PrefillRole(addresses, key, seconds)
    async with (
        Engine.open(model, **SETTINGS | settings) as engine,
        role.played_by(engine, Front(Lifecycle())),
    ):
        yield engine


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
