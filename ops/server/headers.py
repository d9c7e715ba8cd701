"""What keys and request ids may be, since both travel in headers, of HTTP or of gRPC."""

import re
import secrets
import uuid

KEY_RULE = "has to be ASCII, not empty and without spaces"


def is_key(text: str) -> bool:
    return bool(re.fullmatch("[!-~]+", text))


def bears_key(authorization: str, *keys: str) -> bool:
    """Says whether the header holds one of the keys, in a time that does not depend on their contents."""
    scheme, _, given = authorization.partition(" ")
    matches = [secrets.compare_digest(given.strip().encode(), key.encode()) for key in keys]
    return scheme.lower() == "bearer" and any(matches)


def is_request_id(text: str) -> bool:
    return bool(re.fullmatch("[ -~]{1,200}", text))


def request_id_from(given: str) -> str:
    """Returns the client's id if it is fit for a header, and else a new one."""
    return given if is_request_id(given) else uuid.uuid4().hex
