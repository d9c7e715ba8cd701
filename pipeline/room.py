"""Whether a request could ever fit the context and the cache."""

from ..models.limits import BLOCK_TOKENS
from ..stages.config import GenerationConfig
from ..stages.errors import InvalidRequest
from .reports import EngineInfo


def output_limit(
    info: EngineInfo,
    prompt_tokens: int,
    config: GenerationConfig,
    most: int | None,
    most_beams: int | None = None,
) -> int:
    """The tokens that each sequence may generate: `most`, or else all that fit."""
    first = 1 if most is None else min(1, most)
    field, width = _widest(config)
    if config.beam_search and most_beams:
        width = min(width, most_beams)
    # From the least that is asked to the most, so that the first field to blame is the cause.
    _room(info, "prompt", prompt_tokens, first, field, 1)
    _room(info, field, prompt_tokens, first, field, width)
    if most is None:
        most = _room(info, "min_new_tokens", prompt_tokens, config.min_new_tokens, field, width)
    _room(info, "max_new_tokens", prompt_tokens, most, field, width)
    if config.beam_search and config.num_return_sequences > (last := config.beam_width(most - 1)):
        message = (
            f"num_return_sequences is {config.num_return_sequences:,}; the search ends with {last:,} beams"
        )
        raise InvalidRequest(message, "num_return_sequences")
    return most


def _widest(config: GenerationConfig) -> tuple[str, int]:
    if config.variable_num_beams:
        return "variable_num_beams", max(config.variable_num_beams)
    if config.beam_search:
        return "num_beams", config.num_beams
    return "num_return_sequences", config.num_return_sequences


def _room(
    info: EngineInfo, field: str, prompt_tokens: int, new_tokens: int, width_field: str, width: int
) -> int:
    """The tokens that each of `width` sequences can add. Blames `field` for fewer than `new_tokens`."""
    context, cache = info.max_model_len, info.kv_cache_tokens
    # Sequences share the prompt's full blocks, and split the others.
    shared, rest = divmod(prompt_tokens, BLOCK_TOKENS)
    cache_room = (cache // BLOCK_TOKENS - shared) // width * BLOCK_TOKENS - rest
    if new_tokens <= (room := min(context - prompt_tokens, cache_room)):
        return room
    asked = f"prompt has {prompt_tokens:,} tokens"
    if field.endswith("new_tokens"):
        asked += f" and {field} is {new_tokens:,}"
    elif new_tokens:
        asked += " and needs room for 1 more"
    if prompt_tokens + new_tokens > context:
        raise InvalidRequest(f"{asked}; this model takes {context:,} in all. Ask for less.", field)
    each = f" for each of {width:,} sequences ({width_field})" if width > 1 else ""
    remedy = "Ask for less or raise kv_cache_tokens."
    raise InvalidRequest(f"{asked}{each}; the cache holds {cache:,} tokens. {remedy}", field)
