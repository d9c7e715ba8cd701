"""The kernel interface and its implementations."""
