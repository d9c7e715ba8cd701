"""A pytest plugin for `make sanitize`: it runs the native kernels' cases on a sanitizer's build of them."""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from sysconfig import get_config_var

import torch

from headrace.models.kernels.native.memory import Arena


def _load(level):
    name = f"headrace.models.kernels.native._{level}"
    assert name not in sys.modules, f"the normal build of {name} is already loaded"
    path = Path(os.environ["SANITIZED_BUILD"], f"_{level}{get_config_var('EXT_SUFFIX')}")
    spec = spec_from_file_location(name, path.resolve())
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


# This happens on import, before a conftest can ask for the normal build.
for level in _load("portable").supported_levels():
    if level != "portable":
        _load(level)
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
