"""The first stage: sole owner of request state and cache blocks."""

from .policy import Scheduler
from .stage import run_scheduler

__all__ = ["Scheduler", "run_scheduler"]
