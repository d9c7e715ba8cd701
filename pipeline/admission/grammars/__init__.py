"""Compiles a request's output format to the grammar that enforces it."""
