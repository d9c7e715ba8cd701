"""Strict JSON, as every transport reads and writes it."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json, to_json

from ...pipeline import InvalidRequest

MAX_BODY_BYTES = 32 << 20

Json = dict[str, Any]


def decode(data: bytes | bytearray, what: str = "the body") -> Json:
    """Parses an object. It refuses NaN, lone surrogates, and nesting deeper than 200 levels."""
    try:
        fields = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequest(f"{what} is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequest(f"{what} has to be a JSON object")
    return fields


def encode(fields: Mapping[str, object]) -> bytes:
    return to_json(fields, inf_nan_mode="null")
