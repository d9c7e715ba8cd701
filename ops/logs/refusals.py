"""`request.rejected`, which every transport logs alike."""

import logging
import re

from ...pipeline.telemetry.events import emit

_QUOTED = re.compile(r"""(?<!\w)(['"]).*\1""", re.DOTALL)
_MOST_CHARACTERS = 500


def log_refusal(
    request_id: str, status: int, route: str, message: str, param: str | None, log_content: bool
) -> None:
    # What a message quotes of a prompt is for its sender alone.
    if not log_content and param and param.startswith(("prompt", "messages")):
        message = _QUOTED.sub("'...'", message)
    fields = {"route": route[:_MOST_CHARACTERS], "error": message[:_MOST_CHARACTERS], "param": param}
    emit(logging.WARNING, "request.rejected", request_id=request_id, status=status, **fields)
