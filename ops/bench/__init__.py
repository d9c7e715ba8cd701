"""Measuring an engine or a server under a load."""
