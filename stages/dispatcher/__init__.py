"""The fifth stage: hands each request its rows, checks for stops, and settles the step."""

from .stage import Dispatcher

__all__ = ["Dispatcher"]
