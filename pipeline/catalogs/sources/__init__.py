"""Where a catalog's items come from: files, lists and arrays. Tokenizing them is the builder's job."""

from .raw import RawItems
from .read import Source, read_source

__all__ = ["RawItems", "Source", "read_source"]
