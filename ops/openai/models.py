"""The engine under the names that clients call it by."""

import reprlib
import time
from collections.abc import Sequence

from ...pipeline import Engine
from .errors import UnknownModel
from .wire import Json


class Served:
    def __init__(self, engine: Engine, names: Sequence[str] = ()) -> None:
        self.engine = engine
        self._names = list(dict.fromkeys(names)) or [engine.info.model]
        self._created = int(time.time())

    def name(self, asked: str | None) -> str:
        """What the reply to a request for `asked` calls the model."""
        if asked is None:
            return self._names[0]
        if asked not in self._names:
            served = " or ".join(map(repr, self._names))
            raise UnknownModel(f"the model {reprlib.repr(asked)} is not served here. Ask for {served}.")
        return asked

    def card(self, name: str) -> Json:
        return {
            "id": self.name(name),
            "object": "model",
            "created": self._created,
            "owned_by": "headrace",
            "max_model_len": self.engine.info.max_model_len,
        }

    def cards(self) -> Json:
        return {"object": "list", "data": [self.card(name) for name in self._names]}
