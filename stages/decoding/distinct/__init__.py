"""Sampling in which no two sequences give the same item."""
