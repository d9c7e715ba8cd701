"""The native CPU kernels: C++, built once for each instruction level."""

from importlib import import_module

from .kernels import NativeKernels

__all__ = ["NativeKernels", "supported_levels"]


def supported_levels() -> list[str]:
    """Returns the levels that this processor runs, best first, or none if the modules are not built."""
    try:
        portable = import_module("._portable", __package__)
    except ImportError:
        return []
    return list(portable.supported_levels())
