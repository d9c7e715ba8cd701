"""Accounting for the cache: a pool of blocks for each group of layers, and a table in each for a sequence."""

from .groups import Cache, Tables
from .interface import Moves
from .pool import BlockPool, Returned, release

__all__ = ["BlockPool", "Cache", "Moves", "Returned", "Tables", "release"]
