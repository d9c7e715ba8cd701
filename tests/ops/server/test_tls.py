"""A prefill server and its peer, both behind TLS, with the flags for browsers and for lenient requests."""

import ssl

import grpc
import httpx
import pytest
from typer.testing import CliRunner

from headrace.ops.bench.load import BenchError
from headrace.ops.bench.remote import ServerTarget
from headrace.ops.cli.app import app
from headrace.ops.grpc import Client
from headrace.ops.server.tls import Authorities
from headrace.pipeline import EngineClosed
from support.certificates import self_signed
from support.checkpoints import CONTEXT
from support.commands import PATIENCE, launched

PAGE = "https://app.example.com"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return self_signed(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def prefill(tiny, files):
    certificate, key = files
    (both := key.with_name("both.pem")).write_bytes(certificate.read_bytes() + key.read_bytes())
    shared = [
        tiny,
        "--port",
        0,
        "--grpc-port",
        0,
        "--threads",
        1,
        "--kv-cache-tokens",
        2048,
        "--api-key",
        "k",
    ]
    with launched(*shared, "--role", "decode", "--ssl-certfile", both) as decode:
        flags = ["--role", "prefill", "--decode-peer", decode.wait_for("grpc.listening")["address"]]
        flags += ["--ssl-certfile", certificate, "--ssl-keyfile", key, "--peer-cafile", certificate]
        flags += ["--allowed-origins", PAGE, "--ignore-unknown-fields", "--cap-max-tokens"]
        with launched(*shared, *flags) as server:
            server.wait_for("server.ready")
            server.wait_for("peer.connected")
            yield server
            trust = ssl.create_default_context(cafile=certificate)
            with httpx.Client(verify=trust, trust_env=False) as idle:
                idle.get(f"{server.url}/health")
                server.process.terminate()
                assert (server.wait(), server.events(level="error")) == (0, [])


async def test_the_ports_take_only_tls_and_the_flags_reach_the_server(prefill, files, engine, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    prompt, options = [7] * (CONTEXT - 9), {"seed": 1, "ignore_eos": True}
    (expected,) = (await engine.generate(prompt, **options)).sequences
    body = {"prompt": prompt, "max_tokens": 10**6, "colour": "red"} | options
    headers = {"Authorization": "Bearer k", "Origin": PAGE, "X-Request-Id": "secure"}
    trust = ssl.create_default_context(cafile=files[0])
    async with httpx.AsyncClient(verify=trust, timeout=PATIENCE, trust_env=False) as http:
        reply = await http.post(f"{prefill.url}/v1/completions", json=body, headers=headers)
        with pytest.raises(httpx.TransportError):
            await http.get(f"{prefill.url}/health".replace("https:", "http:"))
    assert (reply.json()["choices"][0]["text"], reply.json()["usage"]["total_tokens"]) == (
        expected.text,
        CONTEXT,
    )
    assert reply.headers["access-control-allow-origin"] == PAGE
    assert prefill.wait_for("request.fields_ignored", request_id="secure")["fields"] == ["colour"]
    prefill.wait_for("request.handed_over", request_id="secure")

    address = prefill.wait_for("grpc.listening")["address"]
    credentials = grpc.ssl_channel_credentials(files[0].read_bytes())
    async with Client.open(address, api_key="k", credentials=credentials) as client:
        assert (await client.generate(prompt, **options)).sequences[0].token_ids == expected.token_ids
    async with Client.open(address, api_key="k") as plain:
        with pytest.raises(EngineClosed):
            await plain.generate(prompt)

    async with ServerTarget.open(prefill.url, None, "k", 256, Authorities.read(files[0])) as target:
        assert target.model == engine.info.model
    with pytest.raises(BenchError, match="certificate"):
        async with ServerTarget.open(prefill.url, None, "k", 256):
            pass
    assert prefill.events("request.failover") == []


def test_a_bad_file_or_origin_is_refused_before_the_model_is_read(tmp_path, files):
    certificate, key = files
    other_key, locked = self_signed(tmp_path, "other")[1], self_signed(tmp_path, "locked", "secret")
    (damaged := tmp_path / "damaged.pem").write_text(certificate.read_text().replace("MI", "!!", 1))
    prefill = ["--role", "prefill", "--decode-peer", "127.0.0.1:1"]
    for flags, words in [
        (["--ssl-keyfile", key], "needs --ssl-certfile"),
        (["--ssl-certfile", tmp_path / "absent"], "no file"),
        (["--ssl-certfile", certificate], "no private key"),
        (["--ssl-certfile", key, "--ssl-keyfile", certificate], "no certificate"),
        (["--ssl-certfile", certificate, "--ssl-keyfile", other_key], "mismatch"),
        (["--ssl-certfile", damaged, "--ssl-keyfile", key, "--replicas", 2], "damaged"),
        (["--ssl-certfile", locked[0], "--ssl-keyfile", locked[1]], "encrypted"),
        (["--peer-cafile", certificate], "needs --role prefill"),
        ([*prefill, "--peer-cafile", damaged], "is damaged"),
        (["--allowed-origins", f"{PAGE}/"], "as a browser sends it"),
    ]:
        done = CliRunner().invoke(app, ["serve", str(tmp_path), "--port", "0", *map(str, flags)])
        assert done.exit_code == 2
        assert words in " ".join(done.output.replace("│", " ").split())
