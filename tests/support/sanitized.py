"""A pytest plugin for `make sanitize`: it runs the native kernels' cases on a sanitizer's build of them."""

import os
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from sysconfig import get_config_var

import torch

from headrace.models.kernels.native import supported_levels
from headrace.models.kernels.native.memory import Arena

PACKAGE = "headrace.models.kernels.native"


def _load(path):
    """Returns the module's level."""
    level = path.name.partition(".")[0].removeprefix("_")
    name = f"{PACKAGE}._{level}"
    assert name not in sys.modules, f"the normal build of {name} is already loaded"
    spec = spec_from_file_location(name, path.resolve())
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return level


# This happens on import, before a conftest can ask for the normal build. Only these levels are then offered.
_BUILT = list(map(_load, Path(os.environ["SANITIZED_BUILD"]).glob(f"_*{get_config_var('EXT_SUFFIX')}")))
assert _BUILT, "there is no sanitizer's build"
_LEVELS = [level for level in supported_levels() if level in _BUILT]
import_module(f"{PACKAGE}._portable").supported_levels = lambda: _LEVELS
# AddressSanitizer guards only the ends of what malloc gives, and an arena's tensors lie side by side.
Arena.zeros = lambda self, *shape, dtype: torch.zeros(shape, dtype=dtype)


def pytest_ignore_collect(collection_path):
    return collection_path.name in ("test_triton.py", "test_graphs.py") or None


def pytest_collection_modifyitems(items):
    """Leaves out the cases of the other kernel sets."""

    def is_native(item):
        params = item.callspec.params.values() if hasattr(item, "callspec") else ()
        return not any(str(value) in ("triton", "reference") for value in params)

    items[:] = filter(is_native, items)
