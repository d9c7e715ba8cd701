"""Headrace's public API."""

from ..models.errors import HeadraceError, LoadError
from ..stages.config import GenerationConfig, GenerationOptions
from ..stages.errors import EngineClosed, InvalidRequest, Overloaded, RequestFailed, RequestTimeout
from ..stages.input_embedding import InputEmbedding
from ..stages.processors.interface import Item, LogitsProcessor
from .catalogs.registry import CatalogInfo
from .engine import Engine
from .reports import EngineInfo, Histogram, StageStats, Stats
from .results import Result, Sequence, Update, Usage
from .stream import Stream

__all__ = [
    "CatalogInfo",
    "Engine",
    "EngineClosed",
    "EngineInfo",
    "GenerationConfig",
    "GenerationOptions",
    "HeadraceError",
    "Histogram",
    "InputEmbedding",
    "InvalidRequest",
    "Item",
    "LoadError",
    "LogitsProcessor",
    "Overloaded",
    "RequestFailed",
    "RequestTimeout",
    "Result",
    "Sequence",
    "StageStats",
    "Stats",
    "Stream",
    "Update",
    "Usage",
]
