"""Peers that do not match, messages that are wrong, and flags that do not go together."""

import asyncio
import logging
import socket
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import grpc
import pytest
import typer

from headrace.ops.cli.serve import check_role
from headrace.ops.grpc import Client
from headrace.ops.split.codec import SERVICE, decode_fingerprint, encode_fingerprint
from headrace.ops.split.v1 import handover_pb2 as pb
from headrace.pipeline import EngineClosed
from headrace.pipeline.handover import fingerprint
from support.checkpoints import random_tokens
from support.commands import launched
from support.handover import calls_of_each_kind
from support.peers import KEY, address_of, embedded_prefill, holding, logged, until_free
from support.sameness import Answer, until_idle

GREEDY = calls_of_each_kind()["greedy"]
METADATA = [("authorization", f"Bearer {KEY}")]
Code = grpc.StatusCode


@pytest.fixture
def errors(caplog):
    caplog.set_level(logging.INFO, "headrace")
    return lambda event: [each.error for each in caplog.records if getattr(each, "event", None) == event]


async def assert_refused(model, address, errors, words, **options):
    async with embedded_prefill(model, address, **options) as engine:
        await GREEDY.on(engine)
        assert engine.stats().output_tokens == 24
    (error,) = errors("peer.refused")
    assert words in error


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "bfloat16"}, "dtype ('bfloat16' here, 'float32' there)"),
        ({"quantize": "int8"}, "quantize ('int8' here, 'none' there)"),
        ({"key": "another"}, "--api-key"),
    ],
)
async def test_a_mismatch_is_refused_by_name(model, pair, errors, options, words):
    await assert_refused(model, address_of(pair[1]), errors, words, **options)


async def test_other_weights_are_refused(tiny, pair, errors):
    await assert_refused(tiny, address_of(pair[1]), errors, "differ in weights")


async def test_another_protocol_is_refused(model, pair, errors, monkeypatch):
    monkeypatch.setattr(fingerprint, "PROTOCOL", 0)
    await assert_refused(model, address_of(pair[1]), errors, "protocol_version ('0' here")


async def test_a_server_without_the_role_is_refused(model, pair, errors):
    await assert_refused(model, address_of(pair[0]), errors, "--role decode")


async def test_other_kernels_only_warn(model, pair, errors):
    async with embedded_prefill(model, address_of(pair[1]), kernels="reference") as engine:
        await engine.generate(random_tokens(40), max_new_tokens=3, cache_salt="other kernels")
        assert engine.stats().output_tokens == 0
    (warning,) = errors("peer.differs")
    assert "kernels ('reference' here, 'native' there)" in warning
    assert "last bits" in warning


async def test_an_unreachable_peer_leaves_the_request_here(model, errors):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        async with embedded_prefill(model, f"127.0.0.1:{deaf.getsockname()[1]}") as engine:
            await GREEDY.on(engine)
    assert [error.partition(":")[0] for error in errors("peer.lost")] == ["UNAVAILABLE"]


async def test_the_http_port_is_named_as_the_mistake(model, pair, errors):
    address = pair[1].url.removeprefix("http://")
    async with embedded_prefill(model, address), Client.open(address) as client:
        with pytest.raises(EngineClosed, match="--grpc-port"):
            await client.generate("Hi")
    assert "--grpc-port" in errors("peer.lost")[0]


async def test_a_request_that_outlasts_the_role_fails_and_is_not_cut_short(model, pair):
    with holding(pair[1]):
        async with asyncio.timeout(60), embedded_prefill(model, address_of(pair[1])) as engine:
            running = engine.stream("Go on", max_new_tokens=1000, ignore_eos=True, num_return_sequences=4)
            stream = await running.__aenter__()
            await anext(stream)
    with pytest.raises(EngineClosed):
        await stream.result()
    await running.__aexit__(None, None, None)
    await until_free(pair[1])


async def status_of(server):
    async with grpc.aio.insecure_channel(address_of(server)) as channel:
        return pb.Status.FromString(
            await channel.unary_stream(f"/{SERVICE}/Watch")(b"", metadata=METADATA).read()
        )


async def test_a_decode_server_checks_what_it_is_sent(pair):
    _, decode = pair
    own = decode_fingerprint((await status_of(decode)).fingerprint)

    def offer(sender=own, **fields):
        options = {"max_new_tokens": 4, "reuse_cache": False}
        fields = {
            "sender": encode_fingerprint(sender),
            "prompt": {"ids": random_tokens(40)},
            "options": options,
        } | fields
        return pb.DecodeRequest(offer=pb.Offer(**fields)).SerializeToString()

    def piece(size):
        return pb.DecodeRequest(piece=bytes(size)).SerializeToString()

    async def send(channel, messages, metadata=METADATA):
        call = channel.stream_stream(f"/{SERVICE}/Decode")(metadata=metadata)
        for message in messages:
            await call.write(message)
        with suppress(grpc.aio.AioRpcError):
            async for _ in call:
                pass
        return await call.code(), await call.details()

    async with grpc.aio.insecure_channel(address_of(decode)) as channel:
        silent = asyncio.create_task(send(channel, [offer()], [*METADATA, ("x-request-id", "silent")]))
        for messages, words in [
            ([b"\xff"], "not a DecodeRequest"),
            ([piece(8)], "has to be its offer"),
            ([offer(), offer()], "has to be its piece"),
            ([offer(), piece(100)], "has 100 bytes"),
            ([offer(), piece(1 << 20)], "has 1,048,576 bytes"),
            ([offer(spans=[{"start": 0, "length": 2**31 - 1}])], "fit the prompt"),
            ([offer(spans=[{}] * 100_000)], "spans: there are 100,000 entries"),
            ([offer(prompt={"ids": [-1]})], "token ids"),
            ([offer(prompt={})], "prompt"),
            ([offer(options={"num_return_sequences": 10**6})], "num_return_sequences"),
            ([offer(replace(own, cache_layout="another"))], "cache_layout"),
        ]:
            code, details = await send(channel, messages)
            assert (code, words in details) == (Code.INVALID_ARGUMENT, True), details
        assert (await send(channel, [], metadata=[]))[0] == Code.UNAUTHENTICATED
        assert (await silent)[0] == Code.DEADLINE_EXCEEDED
    assert "no piece came" in (await logged(decode, "request.failed", request_id="silent"))["error"]
    await until_free(decode)


@asynccontextmanager
async def mock_peer(status, answers):
    """Says that it is well, and answers each offer with these bytes."""

    async def watch(request, context):
        await context.write(status.SerializeToString())
        await asyncio.Event().wait()

    async def decode(requests, context):
        await context.read()
        await context.write(answers.pop(0))
        while isinstance(await context.read(), bytes):
            pass

    server = grpc.aio.server()
    methods = {
        "Watch": grpc.unary_stream_rpc_method_handler(watch),
        "Decode": grpc.stream_stream_rpc_method_handler(decode),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(None)


async def test_a_peer_with_a_stuck_step_gets_no_request(model, pair, errors):
    status = await status_of(pair[1])
    status.unhealthy = "a step has been stuck"
    async with mock_peer(status, []) as address, embedded_prefill(model, address) as engine:
        await GREEDY.on(engine)
    assert (errors("peer.lost"), errors("request.failover")) == ([status.unhealthy], [])


async def test_a_prefill_server_checks_what_it_is_answered(model, pair, errors):
    answers = {
        b"\xff": "malformed",
        b"": "no known kind",
        pb.DecodeResponse(
            blocks_wanted={"groups": [{"places": [10**6]}]}
        ).SerializeToString(): "does not have",
        pb.DecodeResponse(
            progress={"hidden_state": {"dtype": 1, "shape": [10**9]}}
        ).SerializeToString(): "0 bytes",
    }
    async with embedded_prefill(model, address_of(pair[1])) as engine:
        expected = Answer.of(await GREEDY.on(engine))
    async with (
        mock_peer(await status_of(pair[1]), list(answers)) as address,
        embedded_prefill(model, address) as engine,
    ):
        for words in answers.values():
            assert Answer.of(await GREEDY.on(engine)) == expected
            assert words in errors("request.failover")[-1]
        await until_idle(engine)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("prefill", [], None, None), "needs a --decode-peer"),
        (("decode", [], None, None), "needs --grpc-port"),
        (("decode", ["127.0.0.1:1"], None, 0), "needs --role prefill"),
        (("both", [], 5, None), "needs --role"),
        (("prefill", ["127.0.0.1:1"] * 2, None, None), "twice"),
        *(
            (("prefill", [peer], None, None), "not HOST:PORT")
            for peer in ("peer", "peer:0", "::1:80", "a:99999")
        ),
    ],
)
def test_flags_that_do_not_go_together(flags, words):
    with pytest.raises(typer.BadParameter, match=words):
        check_role(*flags)


def test_a_refused_catalog_ends_a_prefill_server_before_it_tries_its_peers(tiny, tmp_path):
    (empty := tmp_path / "shop.txt").touch()
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        role = "--role", "prefill", "--decode-peer", f"127.0.0.1:{unanswered.getsockname()[1]}"
        with launched(
            tiny, "--port", 0, "--kv-cache-tokens", 256, "--catalog", f"shop={empty}", *role
        ) as server:
            assert server.wait() == 1
    assert "catalog 'shop' is refused" in server.wait_for("server.failed")["error"]
    assert server.events("peer.lost") == []
