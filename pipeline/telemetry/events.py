"""Hands events to whatever logging the process has set up. Without any, they go nowhere."""

import logging
import sys
import traceback
from typing import Any

logger = logging.getLogger("headrace")
logger.addHandler(logging.NullHandler())  # Or Python would print warnings itself.


def emit(level: int, event: str, /, **fields: Any) -> None:
    # Until a host configures structlog, it would print everything on standard output. It is not imported
    # here, since its imports draw from the host's `random`.
    structlog = sys.modules.get("structlog")
    if structlog and structlog.is_configured():
        structlog.get_logger(logger.name).log(level, event, **fields)
    elif logger.isEnabledFor(level):
        pairs = " ".join(f"{name}={value!r}" for name, value in fields.items())
        logger.log(level, "%s %s", event, pairs, extra={"event": event, **fields})


def failure(error: BaseException) -> dict[str, str]:
    """An error's fields. The traceback is text, since its frames would keep the model alive in a handler."""
    return {"error": str(error) or repr(error), "exception": "".join(traceback.format_exception(error))}


def milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 3)
