"""The engine under the names that clients call it by."""

import reprlib
import time
from collections.abc import Sequence

from ...pipeline import Engine
from ..server.errors import UnknownModel
from .protocol.replies import Listing, Model


class ServedModel:
    def __init__(self, engine: Engine, names: Sequence[str] = ()) -> None:
        self.engine = engine
        self._names = list(dict.fromkeys(names)) or [engine.info.model]
        self._created = int(time.time())

    def name(self, asked: str | None) -> str:
        """Returns the model's name in the reply to a request for `asked`. Raises `UnknownModel`."""
        if asked is None:
            return self._names[0]
        if asked not in self._names:
            served = " or ".join(map(repr, self._names))
            raise UnknownModel(f"the model {reprlib.repr(asked)} is not served here. Ask for {served}.")
        return asked

    def card(self, name: str) -> Model:
        return {
            "id": self.name(name),
            "object": "model",
            "created": self._created,
            "owned_by": "headrace",
            "max_model_len": self.engine.info.max_model_len,
        }

    def cards(self) -> Listing[Model]:
        return {"object": "list", "data": [self.card(name) for name in self._names]}
