"""The caller's side of a request: it collects what the stages deliver, and hands it out as updates."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...models.errors import HeadraceError
from ...stages.requests.config import GenerationConfig
from ...stages.requests.errors import RequestFailed
from ...stages.requests.request import Delta, Detokenizer, FinishReason, Token
from ..results import Result, Sequence, Update, Usage
from ..telemetry.timings import Stopwatch, Timings


class Aborted(RequestFailed):
    """The caller left the request before its end."""


def check_loop(loop: asyncio.AbstractEventLoop) -> None:
    """A wait on any other loop than the engine's would never be woken."""
    if asyncio.get_running_loop() is not loop:
        raise HeadraceError(
            "the engine belongs to the event loop that opened it. "
            "From another thread, call it through asyncio.run_coroutine_threadsafe."
        )


@dataclass(slots=True)
class _Output:
    deliveries: list[Delta] = field(default_factory=list)
    read: int = 0  # Deliveries that an update has carried.


class Mailbox:
    """A request's `Recipient`. Deliveries pile up here, so the updates of a slow caller merge."""

    # The engine sets these once the request is admitted, before any stage has it.
    prompt: tuple[int, ...] = ()
    catalog_version: str | None
    weights_version: str | int
    new_detokenizer: Callable[[], Detokenizer]

    def __init__(
        self,
        request_id: str,
        config: GenerationConfig,
        timings: Timings,
        on_release: Callable[["Mailbox"], None],
    ) -> None:
        self.request_id = request_id
        self.abort: Callable[[], None] | None = None  # Set while the scheduler has the request.
        self.error: Exception | None = None
        self.stopwatch = Stopwatch(timings, config.beam_search)
        self.hidden_states: torch.Tensor | None = None
        self._config = config
        self._on_release = on_release
        self._outputs = [_Output() for _ in range(config.num_return_sequences)]
        self._unfinished = len(self._outputs)
        self._unread: dict[int, None] = {}  # An ordered set of sequence indices.
        self._scores: list[Token] = []
        self._cached_tokens = 0
        self._changed = asyncio.Event()
        self._ended = asyncio.Event()

    @property
    def listening(self) -> bool:
        return self.error is None and self._unfinished > 0

    def started(self, cached_tokens: int) -> None:
        self._cached_tokens = cached_tokens
        self.stopwatch.started()

    def scored(self, tokens: list[Token]) -> None:
        self._scores += tokens

    def read_out(self, hidden_state: NDArray[np.float32]) -> None:
        self.hidden_states = torch.from_numpy(hidden_state)

    def expect(self, sequences: int) -> None:
        del self._outputs[sequences:]
        self._unfinished = sequences

    def generated(self, index: int, delivery: Delta) -> None:
        self._outputs[index].deliveries.append(delivery)
        self._unfinished -= delivery.ending is not None
        if delivery.token:
            self.stopwatch.token(index)
        self._unread[index] = None
        self._changed.set()

    def fail(self, error: Exception) -> None:
        if not self.listening:
            return
        self.error = error
        self._end()
        if self.abort:
            self.abort()

    def released(self) -> None:
        self.abort = None
        self._on_release(self)
        self._end()

    async def next_update(self) -> Update | None:
        """None after the last. What was delivered before a failure comes before its error."""
        while not self._unread:
            if self._ended.is_set():
                self._raise_error()
                return None
            self._changed.clear()
            await self._changed.wait()
        return self._take(next(iter(self._unread)))

    def unread_updates(self) -> list[Update]:
        return [self._take(index) for index in list(self._unread)]

    def _take(self, index: int) -> Update:
        del self._unread[index]
        output = self._outputs[index]
        start, output.read = output.read, len(output.deliveries)
        return Update(**self._fields(index, start))

    async def result(self) -> Result:
        await self._ended.wait()
        self._raise_error()
        sequences = [Sequence(**self._fields(index, 0)) for index in range(len(self._outputs))]
        return Result(
            request_id=self.request_id,
            sequences=sequences,
            usage=self.usage(),
            catalog_version=self.catalog_version,
            hidden_states=self.hidden_states,
            weights_version=self.weights_version,
            prompt_token_ids=list(self.prompt),
            prompt_logprobs=self.prompt_logprobs(),
            prompt_top_logprobs=self.prompt_top_logprobs(),
        )

    def prompt_logprobs(self) -> list[float | None] | None:
        return [None, *(token.logprob for token in self._scores)] if self._scored else None

    def prompt_top_logprobs(self) -> list[dict[int, float] | None] | None:
        if not (self._scored and self._config.top_logprobs):
            return None
        return [None, *(dict(token.top_logprobs) for token in self._scores)]

    @property
    def _scored(self) -> bool:
        return self._config.prompt_logprobs and len(self._scores) >= len(self.prompt) - 1

    def usage(self) -> Usage:
        tokens = sum(each.token is not None for output in self._outputs for each in output.deliveries)
        return Usage(prompt_tokens=len(self.prompt), cached_tokens=self._cached_tokens, output_tokens=tokens)

    def finish_reason(self) -> FinishReason:
        """Of a finished request as a whole: `length` if any of its sequences was cut short."""
        endings = (output.deliveries[-1].ending for output in self._outputs)
        return "length" if any(each and each.finish_reason == "length" for each in endings) else "stop"

    def texts(self) -> list[str]:
        return ["".join(each.text for each in output.deliveries) for output in self._outputs]

    def _fields(self, index: int, start: int) -> dict[str, Any]:
        deliveries = self._outputs[index].deliveries[start:]
        tokens, ending = [each.token for each in deliveries if each.token], deliveries[-1].ending
        return {
            "index": index,
            "text": "".join(each.text for each in deliveries),
            "token_ids": [token.id for token in tokens],
            "logprobs": [token.logprob for token in tokens],
            "top_logprobs": [dict(token.top_logprobs) for token in tokens]
            if self._config.top_logprobs
            else None,
            "finish_reason": ending and ending.finish_reason,
            "stop_reason": ending and ending.stop_reason,
            "items": [each.item for each in deliveries if each.item],
            "score": ending and ending.score,
        }

    def _end(self) -> None:
        self.stopwatch.stop()
        self._ended.set()
        self._changed.set()

    def _raise_error(self) -> None:
        if self.error:
            raise self.error
