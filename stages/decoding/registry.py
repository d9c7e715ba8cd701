"""The one place that chooses a request's decoding."""

from ..requests.config import GenerationConfig
from .beam import BEAM_SEARCH
from .distinct import DISTINCT
from .interface import Decoding
from .plain import PLAIN


def decoding_for(config: GenerationConfig, default: Decoding = PLAIN) -> Decoding:
    if config.beam_search:
        return BEAM_SEARCH
    if config.in_turn:
        return DISTINCT
    return default
