"""Logits processors with which a test decides what a request says, and when."""

import asyncio
import threading

import torch


class Script:
    """Makes every sequence say these tokens, and then repeat the last."""

    def __init__(self, tokens):
        self._tokens = tokens

    def start(self, prompt):
        return 0

    def apply(self, states, logits):
        logits.fill_(-torch.inf)
        for row, position in enumerate(states):
            logits[row, self._tokens[min(position, len(self._tokens) - 1)]] = 0

    def advance(self, position, token):
        return position + 1


class Gate:
    """Holds the compute thread, and so the whole engine, until its `with` block is left."""

    def __init__(self):
        self._loop = asyncio.get_running_loop()
        self._open = threading.Event()
        self.reached = asyncio.Event()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._open.set()

    def start(self, prompt):
        return None

    def apply(self, states, logits):
        self._loop.call_soon_threadsafe(self.reached.set)
        self._open.wait()

    def advance(self, state, token):
        return None
