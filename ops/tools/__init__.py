"""Tool calls and reasoning in chat: what a request's tools demand of the engine, and how replies are read."""

from .reader import CallDelta, Delta, ReplyReader
from .rules import ChatRules

__all__ = ["CallDelta", "ChatRules", "Delta", "ReplyReader"]
