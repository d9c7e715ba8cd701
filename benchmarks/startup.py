"""How long `headrace serve` takes to be ready, and what its first request then costs.

Beside it are a bare `import torch`, and the least that any program pays which gets the model's configuration
and tokenizer from transformers.

Usage: startup.py [MODEL [ROUNDS]]. A first round, which does not count, fills the hub's cache, the page cache
and Python's bytecode caches.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import Request, urlopen

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADRACE = Path(sys.executable).with_name("headrace")
ENVIRONMENT = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
LIBRARIES = """import gc; gc.disable(); import torch; from transformers import AutoConfig, AutoTokenizer
for each in AutoConfig, AutoTokenizer: each.from_pretrained({model!r}, local_files_only=True)"""


def python_seconds(code):
    """Stops the clock before the interpreter's exit, which a server that is ready has not paid either."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"{code}\nimport os; os._exit(0)"], env=ENVIRONMENT, check=True)
    return time.perf_counter() - started


def chat_seconds(url, model, text):
    body = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 1}
    # Another salt keeps the second request from reusing the first one's prefix.
    data = json.dumps(body | {"cache_salt": text}).encode()
    started = time.perf_counter()
    with urlopen(Request(f"{url}/v1/chat/completions", data, {"Content-Type": "application/json"})) as reply:
        reply.read()
    return time.perf_counter() - started


def serve_seconds(model):
    """Returns when each event was logged, counted from the launch, and how long two requests then took."""
    command = [HEADRACE, "serve", model, "--port", "0"]
    started, seconds = time.perf_counter(), {}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=ENVIRONMENT) as server:
        try:
            for event in map(json.loads, server.stderr):
                name = f"{event['event']} {event.get('phase', '')}".strip()
                seconds[name] = time.perf_counter() - started
                if name == "server.listening":
                    url = event["url"]
                elif name == "server.ready":
                    seconds["first request"] = chat_seconds(url, model, "Name a river.")
                    seconds["second request"] = chat_seconds(url, model, "Name a lake.")
                    return seconds
        finally:
            server.kill()
    sys.exit(f"the server ended with {event}")


def measure(model):
    seconds = serve_seconds(model)
    seconds["import torch"] = python_seconds("import torch")
    seconds["torch and transformers"] = python_seconds(LIBRARIES.format(model=model))
    return seconds


def main(model=MODEL, rounds=5):
    measure(model)
    runs = [measure(model) for _ in range(int(rounds))]
    for name in runs[0]:
        seconds = [run[name] for run in runs]
        print(f"{name:<24} {statistics.median(seconds):6.3f} s ({min(seconds):.3f} to {max(seconds):.3f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
