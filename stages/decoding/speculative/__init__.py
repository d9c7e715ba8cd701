"""In speculative decoding a drafter guesses a sequence's next tokens, and one model row checks them all.

A draft is accepted exactly when the model draws the same token, so no drafter can change a result.
"""

from ..interface import Decoding
from ..plain.output import PlainOutput
from .planner import SpeculativePlanner
from .sampler import SpeculativeSampler

SPECULATIVE = Decoding(SpeculativePlanner, SpeculativeSampler, PlainOutput)
