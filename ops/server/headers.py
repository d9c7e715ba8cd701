"""What keys and request ids may be, since both travel in headers, of HTTP or of gRPC."""

import re
import uuid
from collections.abc import Iterable

KEY_RULE = "has to be ASCII, not empty and without spaces"


def is_key(text: str) -> bool:
    return bool(re.fullmatch("[!-~]+", text))


def is_request_id(text: str) -> bool:
    return bool(re.fullmatch("[ -~]{1,200}", text))


def request_id_from(given: str) -> str:
    """The client's, if it is fit for a header."""
    return given if is_request_id(given) else uuid.uuid4().hex


def without_request_id(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """For a reply that is relayed by something that adds the id itself."""
    return [each for each in headers if each[0] != b"x-request-id"]
