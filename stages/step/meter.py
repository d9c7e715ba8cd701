"""A meter counts the steps that a stage has passed on, and the time that it has held them."""

import time
from collections.abc import Callable


class StageMeter:
    now = staticmethod(time.perf_counter)

    def __init__(self, on_span: Callable[[float, float], None] | None = None) -> None:
        self._on_span = on_span
        self.steps = 0
        self.seconds = 0.0
        self.latest = 0.0  # When it last passed a step on.

    def record(self, started: float) -> None:
        """Counts a step that the stage has just passed on."""
        self.steps += 1
        self.latest = self.now()
        self.seconds += self.latest - started
        if self._on_span:
            self._on_span(started, self.latest)
