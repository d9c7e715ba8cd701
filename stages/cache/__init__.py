"""Accounting for the cache: a pool of blocks for each group of layers, and a table in each for a sequence."""

from .interface import CacheOps
from .manager import BlockTables, CacheManager
from .pool import BlockPool, PendingFrees, release

__all__ = ["BlockPool", "BlockTables", "CacheManager", "CacheOps", "PendingFrees", "release"]
