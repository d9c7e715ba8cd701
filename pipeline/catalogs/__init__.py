"""Catalogs: read from their sources, built, kept by name, and applied to requests."""
