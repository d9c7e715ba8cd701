"""Tool calls and reasoning in chat: what tools demand of the engine, and how replies are parsed."""

from .parser import CallDelta, Delta, ReplyParser
from .plan import ToolPlan

__all__ = ["CallDelta", "Delta", "ReplyParser", "ToolPlan"]
