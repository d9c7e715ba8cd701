"""The CUDA kernels: cuBLAS for matrix products and Triton for the rest. Importing this imports Triton."""

from .kernels import TritonKernels

__all__ = ["TritonKernels"]
