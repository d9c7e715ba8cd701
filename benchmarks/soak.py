"""Sends a server with a small cache mixed, abandoned and invalid requests, and then audits it.

PYTHONPATH=tests python benchmarks/soak.py [MODEL]. The default model is the tests' tiny checkpoint.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from tokenizers.pre_tokenizers import ByteLevel

from support.checkpoints import byte_tokenizer, random_model, save
from support.commands import PATIENCE, serving

CACHE_TOKENS = 2048
MOST_GROWTH = 0.02  # Of resident memory, over the second half.
OPENINGS = ["", "You are a terse assistant. " * 3, "Écoute bien 🌊 " * 4]
WORDS = ["mill", "race", "wheel", "weir", "flour", "stone", "gate", "pond", "oak", "eel"]
OPTIONS = [
    {},
    {"temperature": 0, "stop": ["e", "\n\n"]},
    {"n": 4, "top_p": 0.9},
    {"n": 3, "use_beam_search": True},
    {"repetition_penalty": 1.2, "presence_penalty": 0.5},
    {"structured_outputs": {"regex": "[a-z]{1,20}"}},
    {"response_format": {"type": "json_object"}},
    {"logprobs": 1},
]
SPOILERS = [
    {"temperature": -1},
    {"max_tokens": 10**9},
    {"n": 0},
    {"no_such_field": 1},
    {"model": "another"},
    {"logit_bias": {"99999999": 1}},
    {"structured_outputs": {"regex": "("}},
]


def mixed_request(draw):
    text = draw.choice(OPENINGS) + " ".join(draw.choices(WORDS, k=draw.randint(1, 12)))
    body = {"max_tokens": draw.randint(1, 48), "stream": draw.random() < 0.5} | draw.choice(OPTIONS)
    if draw.random() < 0.5:
        return "/v1/completions", body | {"prompt": text}
    messages = [{"role": "user", "content": text}]
    return "/v1/chat/completions", body | {"messages": messages, "logprobs": "logprobs" in body}


async def send(client, number):
    """Whether the request went as its kind should. Each kind is a fixed share of the numbers."""
    draw = random.Random(number)
    route, body = mixed_request(draw)
    headers = {"X-Request-Id": str(number)}
    if number % 10 == 0:
        content = json.dumps(body | draw.choice(SPOILERS))[: -1 if draw.random() < 0.2 else None]
        reply = await client.post(route, content=content, headers=headers)
        return "invalid", reply.status_code in (400, 404)
    if number % 10 <= 2:
        # Some leave while they wait, and some in the middle of a stream.
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(None if body["stream"] and draw.random() < 0.7 else draw.uniform(0.02, 1)),
                client.stream("POST", route, json=body | {"max_tokens": 300}, headers=headers) as reply,
            ):
                async for _ in reply.aiter_raw():
                    return "abandoned", reply.status_code == 200
        return "abandoned", True
    reply = await client.post(route, json=body, headers=headers)
    whole = reply.text.endswith("data: [DONE]\n\n") if body["stream"] else "choices" in reply.json()
    return "complete", reply.status_code == 200 and whole


def new_client(server):
    # No TLS is spoken, and loading the certificates for each client would take seconds.
    return httpx.AsyncClient(base_url=server.url, timeout=PATIENCE, trust_env=False, verify=False)


async def metrics_when_idle(server):
    async with new_client(server) as client, asyncio.timeout(PATIENCE):
        while True:
            await asyncio.sleep(1)
            families = text_string_to_metric_families((await client.get("/metrics")).text)
            found = {
                (each.name, *each.labels.values()): each.value for one in families for each in one.samples
            }
            if not (found["headrace_requests_running",] or found["headrace_requests_waiting",]):
                return found


async def soak(server, requests, clients):
    """Gives the checks that failed. A hang ends it with a timeout."""
    numbers, outcomes, memory = iter(range(requests)), Counter(), []
    process, started = psutil.Process(server.process.pid), time.perf_counter()

    async def work():
        async with new_client(server) as client:
            for number in numbers:
                outcomes[await send(client, number)] += 1
                if outcomes.total() % (requests // 10) == 0:
                    memory.append(process.memory_info().rss >> 20)

    await asyncio.gather(*(work() for _ in range(clients)))
    print(f"{requests:,} requests from {clients} clients in {time.perf_counter() - started:.0f} s")
    metrics = await metrics_when_idle(server)
    ends = [each for each in server.events() if each["event"].startswith("request.")]
    logged = Counter(each["request_id"] for each in ends)
    print("sent, and whether it went right:", dict(outcomes))
    print("logged:", dict(Counter(each["event"] for each in ends)))
    print(f"preemptions: {metrics['headrace_preemptions_total',]:,.0f}")
    print("resident MiB after each tenth:", *memory)
    checks = {
        "every reply is what its request calls for": all(right for _, right in outcomes),
        "no error is logged": not server.events(level="error") and not server.events("request.failed"),
        "no request is logged twice": max(logged.values()) == 1,
        "all that stayed are logged": all(str(n) in logged for n in range(requests) if n % 10 not in (1, 2)),
        "every block is free": metrics["headrace_cache_blocks", "used"] == 0,
        "memory is flat": max(memory[5:]) <= memory[4] * (1 + MOST_GROWTH),
    }
    return [name for name, holds in checks.items() if not holds]


def tiny_checkpoint(folder):
    # A tokenizer keeps the 10,000 first words that it sees. The tests' one takes a whole prompt for a word,
    # so it would grow for longer than the soak lasts. This one splits words, as real ones do.
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    tokenizer.save_pretrained(folder)
    return save(random_model(), folder, tokenizer=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=200)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # One compute thread, since the clients need a core.
        flags = "--kv-cache-tokens", CACHE_TOKENS, "--threads", 1
        with serving(given.model or tiny_checkpoint(folder), *flags) as server:
            failed = asyncio.run(soak(server, given.requests, given.clients))
    sys.exit(f"It is not so that: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
