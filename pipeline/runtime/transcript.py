"""All that one sequence has been given, and how much of it the caller has read."""

from collections.abc import Mapping

from ...stages.processors.interface import Item
from ...stages.requests.request import Delta, Finish
from ..results import Sequence, Update


class Transcript:
    """Keeps lists of numbers and strings. An object for each token would keep the garbage collector busy."""

    def __init__(self, index: int, *, top_logprobs: bool) -> None:
        self.finish: Finish | None = None
        self._index = index
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[Mapping[int, float]] | None = [] if top_logprobs else None
        self._texts: list[str] = []
        self._items: list[Item] = []
        self._read = 0, 0, 0  # How many tokens, texts and items the updates so far have held.

    @property
    def length(self) -> int:
        return len(self._token_ids)

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def add(self, delta: Delta) -> None:
        token, text, item, self.finish = delta
        self._texts.append(text)
        if token:
            self._token_ids.append(token.id)
            self._logprobs.append(token.logprob)
            if self._top_logprobs is not None:
                self._top_logprobs.append(token.top_logprobs)
        if item:
            self._items.append(item)

    def take_update(self) -> Update:
        """Returns what has come since the last update."""
        (tokens, texts, items), finish = self._read, self.finish
        self._read = len(self._token_ids), len(self._texts), len(self._items)
        return Update(
            index=self._index,
            text="".join(self._texts[texts:]),
            token_ids=self._token_ids[tokens:],
            logprobs=self._logprobs[tokens:],
            top_logprobs=self._top_logprobs_from(tokens),
            items=self._items[items:],
            finish_reason=finish.finish_reason if finish else None,
            stop_reason=finish.stop_reason if finish else None,
            score=finish.score if finish else None,
        )

    def whole(self) -> Sequence:
        """Returns the finished sequence."""
        assert self.finish
        return Sequence(
            index=self._index,
            text=self.text,
            token_ids=self._token_ids.copy(),
            logprobs=self._logprobs.copy(),
            top_logprobs=self._top_logprobs_from(0),
            items=self._items.copy(),
            finish_reason=self.finish.finish_reason,
            stop_reason=self.finish.stop_reason,
            score=self.finish.score,
        )

    def _top_logprobs_from(self, start: int) -> list[dict[int, float]] | None:
        return None if self._top_logprobs is None else [dict(top) for top in self._top_logprobs[start:]]
