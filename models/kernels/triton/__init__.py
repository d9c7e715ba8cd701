"""The CUDA kernels: cuBLAS for matrix products, Triton for the rest, and graphs for decode steps."""
