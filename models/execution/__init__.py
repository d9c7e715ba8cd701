"""Execution runs a loaded model on its cache."""
