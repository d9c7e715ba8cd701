"""Follows one sequence token by token: its text, its items, and whether it has ended."""

from ..request import Delivery, Ending, Request, TextReader, Token


class Follower:
    __slots__ = ("_length", "_reader", "_state")

    def __init__(self, reader: TextReader | None, state: object, length: int = 0) -> None:
        self._reader = reader
        self._state = state  # Of the request's constraint.
        self._length = length

    @classmethod
    def start(cls, request: Request, *, text: bool = True) -> "Follower":
        return cls(request.recipient.new_reader() if text else None, request.constraint_state)

    def fork(self) -> "Follower":
        return Follower(self._reader and self._reader.fork(), self._state, self._length)

    def after(self, request: Request, output: tuple[int, ...]) -> "Follower":
        """A fork that has followed output which the caller has already. It holds back the same text."""
        follower = self.fork()
        for token in output:
            follower.add(request, Token(token, 0.0, {}))
        return follower

    def add(self, request: Request, token: Token) -> Delivery:
        self._length += 1
        item, ending = None, None
        if constraint := request.constraint:
            self._state = constraint.advance(self._state, token.id)
            item = constraint.item(self._state)
            ending = Ending("stop") if constraint.ended(self._state) else None
        if token.id in request.stop_token_ids or (constraint and constraint.closes(self._state)):
            return self.end(request, Ending("stop", token.id), Delivery(token, item=item))
        text, stop = (
            self._reader.add(token.id, may_stop=self._may_stop(request)) if self._reader else ("", None)
        )
        if stop is not None:
            return Delivery(token, text, item, Ending("stop", stop))
        if not ending and self._length == request.max_new_tokens:
            ending = Ending("length")
        return (
            self.end(request, ending, Delivery(token, text, item)) if ending else Delivery(token, text, item)
        )

    def end(self, request: Request, ending: Ending, last: Delivery) -> Delivery:
        """Adds the text that was held back."""
        rest, stop = self._reader.flush(may_stop=self._may_stop(request)) if self._reader else ("", None)
        return Delivery(
            last.token, last.text + rest, last.item, ending if stop is None else Ending("stop", stop)
        )

    def _may_stop(self, request: Request) -> bool:
        return self._length >= request.config.min_new_tokens
