"""The sizes and records in which a step reaches the kernels."""
