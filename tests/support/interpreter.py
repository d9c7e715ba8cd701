"""A pytest plugin: without a GPU, Triton's kernels run under its interpreter.

Triton decides that as it is imported, and transformers imports it, so this has to come before any test.
"""

import os
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import numpy as np
import torch

HAS_TRITON = find_spec("triton") is not None
INTERPRETED = not torch.cuda.is_available()
TRITON_DEVICE = torch.device("cpu" if INTERPRETED else "cuda:0")


def _interpret():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    # The interpreter patches the whole language again at each call of one Triton function from another,
    # which takes most of its time. A launch patches all but the standard library, and once does for that.
    patch_standard_library = cache(lambda: interpreter._patch_lang(tl.sum.fn))
    # It also works out checks for overflow, which only its debug mode looks at.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    launch = interpreter.InterpretedFunction.run

    def run(self, *args, **options):
        patch_standard_library()
        with np.errstate(all="ignore"):  # As on a GPU, infinities and NaNs are ordinary values.
            return launch(self, *args, **options)

    interpreter.InterpretedFunction.run = run
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **options: self.rewrite()(*args, **options)


if HAS_TRITON and INTERPRETED:
    _interpret()
