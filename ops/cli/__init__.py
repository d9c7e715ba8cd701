"""The `headrace` command."""

import gc
import os
import signal


def main() -> None:
    # No traceback for a Ctrl-C during the imports.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The hub draws bars even when it downloads nothing, and over the command's own.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # gRPC's core writes to standard error itself, and not in the log's format.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Importing torch and transformers makes a million objects that never die. The collector stays off
    # until the engine is open; see `open_engine`.
    gc.disable()
    from .app import app

    app()
