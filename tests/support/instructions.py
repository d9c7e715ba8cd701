"""Environments that hold a child process's torch, numpy and libm to an instruction set."""

import os

import torch
from numpy._core._multiarray_umath import __cpu_dispatch__, __cpu_features__

_LOWEST = {
    "ATEN_CPU_CAPABILITY": "default",
    "NPY_DISABLE_CPU_FEATURES": " ".join(name for name in __cpu_dispatch__ if __cpu_features__[name]),
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA,-AVX512F",
}
_HIGHEST = {name: value for name, value in os.environ.items() if name not in _LOWEST}

ENVIRONMENTS = {"highest": _HIGHEST, "lowest": _HIGHEST | _LOWEST}
if torch.backends.cpu.get_cpu_capability() == "AVX512":
    ENVIRONMENTS["avx2"] = _HIGHEST | {"ATEN_CPU_CAPABILITY": "avx2"}
