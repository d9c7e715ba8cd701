"""One step: its plan, its buffers, the heads that fill its output, and its timing."""
