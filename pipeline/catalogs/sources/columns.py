"""The names under which tables and JSON objects hold an item and its id."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

# Names are compared without case, spaces or punctuation. The first of each kind wins over the others.
_TOKENS = ("tokenids", "tokens", "inputids")
_TEXT = (
    *("text", "title", "name", "item", "product", "label"),
    *(thing + part for thing in ("item", "product") for part in ("text", "title", "name")),
)
_ID = (
    *("id", "sku", "code", "asin", "ean", "upc", "gtin", "isbn", "movieid", "docid", "skuid"),
    *(thing + part for thing in ("item", "product", "article") for part in ("id", "code", "number", "no")),
)
_LIKE_AN_ID = re.compile(r"(?i:(?<![a-z])(ids?|code|number|no|key|sku))\W*$|[a-z]I[dD]$")
_KNOWN = frozenset(_TOKENS + _TEXT + _ID)

WANTED = "text (or title, name) or token_ids"


class Columns(NamedTuple):
    """The indices of the columns that hold the item and its id."""

    item: int
    id: int | None
    tokens: bool  # Whether the item is token ids rather than text.


def count_known(names: Sequence[str]) -> int:
    return len([name for name in names if _normalized(name) in _KNOWN])


@lru_cache(maxsize=64)  # Every line of JSON Lines asks again.
def find_columns(names: tuple[str, ...]) -> Columns:
    """Picks the item's and the id's columns by name. Raises `ValueError` where it would have to guess."""
    tokens = _find(names, _TOKENS, "token_ids")
    item = _find(names, _TEXT, "text") if tokens is None else tokens
    if item is None:
        raise ValueError(f"none of {_listed(names)} names the item. Call it {WANTED}.")
    item_id = _find(names, _ID, "id")
    others = [name for position, name in enumerate(names) if position != item]
    id_like = list(filter(_LIKE_AN_ID.search, others)) if item_id is None else []
    if id_like:
        raise ValueError(f"{_listed(id_like)} may be the item's id. Call it id, or take it out.")
    return Columns(item, item_id, tokens is not None)


def _find(names: Sequence[str], known: Sequence[str], spelling: str) -> int | None:
    found = [position for position, name in enumerate(names) if _normalized(name) in known]
    found = [position for position in found if _normalized(names[position]) == known[0]] or found
    if len(found) > 1:
        candidates = _listed([names[position] for position in found])
        raise ValueError(f"each of {candidates} could be the item's {spelling}. Call just one {spelling}.")
    return found[0] if found else None


def _normalized(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) or "no names"
