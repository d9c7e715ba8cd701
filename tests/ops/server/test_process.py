"""`headrace serve` as a process: its variables, its log, its signals and its exit status."""

import json
import os
import signal
import sys

import httpx
import pytest
from typer.testing import CliRunner

from headrace.ops.cli.app import app
from support.checkpoints import random_model, save
from support.commands import PATIENCE, launched

ENDLESS = {"prompt": "Hello", "ignore_eos": True, "stream": True}


def client_of(server, **options):
    return httpx.Client(base_url=server.url, timeout=PATIENCE, trust_env=False, **options)


def data(lines):
    return [line.removeprefix("data: ") for line in lines if line]


def serve_after(change, model):
    """The command, in a process that first runs some code of the test's."""
    program = sys.executable, "-c", f"{change}\nfrom headrace.ops.cli import main\nmain()"
    return launched(model, "--port", 0, "--kv-cache-tokens", 256, program=program)


def test_a_server_set_up_by_variables_drains_on_sigterm(tmp_path):
    variables = {
        "MODEL": save(random_model(max_position_embeddings=500_000), tmp_path),
        "HTTP_PORT": 0,
        "PORT": "tcp://127.0.0.1:1",  # As Kubernetes sets it.
        "KV_CACHE_TOKENS": 500_000,
        "API_KEY": "sesame",
        "SERVED_MODEL_NAME": "first second",
        "GRACE_SECONDS": 3600,
    }
    env = os.environ | {f"HEADRACE_{name}": str(value) for name, value in variables.items()}
    with launched(env=env) as server, client_of(server, headers={"Authorization": "Bearer sesame"}) as client:
        assert server.url.startswith("http://127.0.0.1:")
        server.wait_for("server.ready")
        assert server.wait_for("engine.ready")["kv_cache_tokens"] == 500_000
        assert client.get("/v1/models").json()["data"][0]["id"] == "first"
        assert client.get("/v1/models", headers={"Authorization": ""}).status_code == 401

        def stream(tokens):
            return client.stream("POST", "/v1/completions", json=ENDLESS | {"max_tokens": tokens})

        with stream(400_000) as left:
            pass
        server.wait_for("request.aborted", request_id=left.headers["x-request-id"])

        with stream(400_000) as long, stream(1000) as short:
            server.process.send_signal(signal.SIGTERM)
            server.wait_for("server.draining")
            assert [client.get(route).status_code for route in ("/health", "/ready")] == [200, 503]
            assert data(short.iter_lines())[-1] == "[DONE]"
            server.process.send_signal(signal.SIGTERM)
            assert "error" in json.loads(data(long.iter_lines())[-1])
        assert server.wait() == 0
    assert server.wait_for("request.finished")["output_tokens"] == 1000
    assert server.wait_for("request.failed")["request_id"] == long.headers["x-request-id"]
    assert all(list(each)[:3] == ["timestamp", "level", "event"] for each in server.events())
    assert server.events()[-1]["event"] == "server.stopped"


def test_health_answers_during_a_load_that_sigterm_ends(tiny):
    hang = "import time, headrace.models.loading.weights as w; w.Weights.load = lambda *_: time.sleep(1e6)"
    with serve_after(hang, tiny) as server, client_of(server) as client:
        statuses = [client.get(route).status_code for route in ("/health", "/ready", "/v1/models")]
        server.process.terminate()
        assert (statuses, server.wait()) == ([200, 503, 503], 0)


def test_a_dead_engine_fails_its_caller_and_the_process(tiny):
    fault = "import headrace.stages.dispatcher as d; d.Dispatcher.__call__ = None"
    with serve_after(fault, tiny) as server, client_of(server) as client:
        server.wait_for("server.ready")
        assert client.post("/v1/completions", json={"prompt": "Hello"}).status_code == 503
        assert server.wait() == 1
    assert "Traceback" in server.wait_for("engine.failed")["exception"]
    assert server.events()[-1]["event"] == "server.failed"


@pytest.mark.parametrize(
    ("flags", "env", "named"),
    [
        (["--api-key", ""], {}, "api-key"),
        ([], {"HEADRACE_API_KEY": ""}, "api-key"),
        ([], {"HEADRACE_LOG_LEVEL": "loud"}, "loud"),
        (["--log-file", "."], {}, "log-file"),
    ],
)
def test_a_bad_setting_is_refused_before_the_model_is_read(tmp_path, flags, env, named):
    done = CliRunner().invoke(app, ["serve", str(tmp_path), "--port", "0", *flags], env=env)
    assert done.exit_code == 2
    assert named in done.output
