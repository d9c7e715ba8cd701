"""What keys, origins and request ids may be, since they travel in headers, of HTTP or of gRPC."""

import re
import secrets
import uuid

KEY_RULE = "has to be ASCII, not empty and without spaces"
ORIGIN_RULE = "is not * or an origin as a browser sends it, such as https://example.com:8443"


def is_key(text: str) -> bool:
    return bool(re.fullmatch("[!-~]+", text))


def bears_key(authorization: str, *keys: str) -> bool:
    """Says whether the header holds one of the keys, in a time that does not depend on their contents."""
    scheme, _, given = authorization.partition(" ")
    matches = [secrets.compare_digest(given.strip().encode(), key.encode()) for key in keys]
    return scheme.lower() == "bearer" and any(matches)


def is_origin(text: str) -> bool:
    """A browser writes its origin in lower case and without a path, and only the same text matches it."""
    return bool(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]+)?", text))


def is_request_id(text: str) -> bool:
    return bool(re.fullmatch("[ -~]{1,200}", text))


def request_id_from(given: str) -> str:
    """Returns the client's id if it is fit for a header, and else a new one."""
    return given if is_request_id(given) else uuid.uuid4().hex
