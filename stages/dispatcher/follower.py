"""Follows one sequence token by token: its text, its items, and whether it has ended."""

from ..requests.request import Delta, Detokenizer, Finish, Request, Token


class SequenceOutput:
    __slots__ = ("_length", "_reader", "_state")

    def __init__(self, reader: Detokenizer | None, state: object, length: int = 0) -> None:
        self._reader = reader
        self._state = state  # Of the request's constraint.
        self._length = length

    @classmethod
    def start(cls, request: Request, *, text: bool = True) -> "SequenceOutput":
        return cls(request.new_detokenizer() if text else None, request.constraint_state)

    def fork(self) -> "SequenceOutput":
        return SequenceOutput(self._reader and self._reader.fork(), self._state, self._length)

    def after(self, request: Request, output: tuple[int, ...]) -> "SequenceOutput":
        """A fork that has followed output which the caller has already. It holds back the same text."""
        follower = self.fork()
        for token in output:
            follower.add(request, Token(token, 0.0, {}))
        return follower

    def add(self, request: Request, token: Token) -> Delta:
        self._length += 1
        item, finish = None, None
        if constraint := request.constraint:
            self._state = constraint.advance(self._state, token.id)
            item = constraint.item(self._state)
            finish = Finish("stop") if constraint.ended(self._state) else None
        if token.id in request.stop_token_ids or (constraint and constraint.closes(self._state)):
            return self.end(request, Finish("stop", token.id), Delta(token, item=item))
        text, stop = (
            self._reader.add(token.id, may_stop=self._may_stop(request)) if self._reader else ("", None)
        )
        if stop is not None:
            return Delta(token, text, item, Finish("stop", stop))
        if not finish and self._length == request.max_new_tokens:
            finish = Finish("length")
        return self.end(request, finish, Delta(token, text, item)) if finish else Delta(token, text, item)

    def end(self, request: Request, finish: Finish, last: Delta) -> Delta:
        """Adds the text that was held back."""
        rest, stop = self._reader.flush(may_stop=self._may_stop(request)) if self._reader else ("", None)
        return Delta(
            last.token, last.text + rest, last.item, finish if stop is None else Finish("stop", stop)
        )

    def _may_stop(self, request: Request) -> bool:
        return self._length >= request.config.min_new_tokens
