"""One exact way to write calls. Past calls, the grammar and the reading of enforced calls all follow it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from .calls import Call

NAME, ARGUMENTS = "NAME", "ARGUMENTS"
JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """The calls of a reply are `opens`, `lead`, each `call` with a `separator` between two, and `closes`."""

    opens: str  # This tag ends the reply's text. Without one, calls are the whole reply.
    lead: str = ""
    call: str  # NAME stands for the tool's name, and ARGUMENTS for a JSON object.
    separator: str
    closes: str = ""

    @property
    def call_parts(self) -> list[str]:
        """What stands before the name, between it and the arguments, and after those."""
        return re.split(f"{NAME}|{ARGUMENTS}", self.call)

    def write(self, calls: Iterable[Call]) -> str:
        head, middle, tail = self.call_parts
        written = (head + call.name + middle + call.arguments + tail for call in calls)
        return self.opens + self.lead + self.separator.join(written) + self.closes
