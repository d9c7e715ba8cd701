"""Speculative decoding: drafters guess a sequence's next tokens, and one row of the model checks them all.

A draft is accepted exactly when the model draws the same token, so no drafter can change a result.
"""

from .drafter import Drafter
from .job import SpeculativeJob
from .model import DraftModel, ModelDrafter
from .ngram import NgramDrafter
from .pace import Pace

__all__ = ["DraftModel", "Drafter", "ModelDrafter", "NgramDrafter", "Pace", "SpeculativeJob"]
