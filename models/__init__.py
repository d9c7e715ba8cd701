"""Checkpoints, architectures, devices and kernels."""
