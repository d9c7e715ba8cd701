"""The `headrace` command."""

import gc
import os
import signal


def main() -> None:
    # A Ctrl-C during the imports should print no traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The hub draws bars even when it downloads nothing, and over the command's own.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # gRPC's core writes to standard error itself, and not in the log's format.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Importing torch and transformers makes a million objects that never die. The garbage collector
    # stays off until the engine is open and `resume_gc` is called.
    gc.disable()
    from .app import app

    app()
