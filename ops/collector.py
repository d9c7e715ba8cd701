"""The garbage collector, which a command starts without."""

import gc


def resume_collector() -> None:
    """What imports and loading made never dies, so the collector need not walk it."""
    gc.freeze()
    gc.enable()
