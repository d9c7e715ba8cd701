"""The `headrace` command."""

import gc


def main() -> None:
    # Importing torch and transformers makes a million objects that never die. The collector stays off
    # until the engine is open; see `open_engine`.
    gc.disable()
    from .app import app

    app()
