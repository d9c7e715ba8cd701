"""Formats in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

# With free white space a model can fill its whole output with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any], *, lenient: bool = False) -> str:
    """The right side of a rule. If `lenient`, keywords that cannot be enforced are passed over."""
    options = _LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps({"x-guidance": options, **schema}, ensure_ascii=False)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
