"""What keys and request ids may be, since both travel in headers, of HTTP or of gRPC."""

import re
import uuid

KEY_RULE = "has to be ASCII, not empty and without spaces"


def is_key(text: str) -> bool:
    return bool(re.fullmatch("[!-~]+", text))


def is_request_id(text: str) -> bool:
    return bool(re.fullmatch("[ -~]{1,200}", text))


def request_id_from(given: str) -> str:
    """The client's, if it is fit for a header."""
    return given if is_request_id(given) else uuid.uuid4().hex
