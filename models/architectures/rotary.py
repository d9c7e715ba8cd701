"""Rotary position tables, with the scaling that a configuration asks for."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import LoadError
from ..loading.checkpoint import reading
from ..repeatable import Circle
from .frequencies import SCALINGS, Rope, Scaled

_ANGLES = 1 << 13  # So many are computed at a time, which keeps them in the processor's cache.


def longest_rope_context(config: Any) -> int:
    """Returns the longest context that every layer's rotation is made for."""
    stated = int(config.max_position_embeddings)

    def longest(parameters: Any) -> int:
        if parameters["rope_type"] not in ("yarn", "longrope"):
            return stated
        # Qwen's model cards add YaRN to a configuration, and leave its context as it was.
        factor = parameters.get("factor") if parameters["rope_type"] == "yarn" else None
        return max(stated, int(parameters["original_max_position_embeddings"] * (factor or 1)))

    with reading("the model's rotary parameters"):
        return min(map(longest, _all_parameters(config)), default=stated)


def short_rope_context(config: Any) -> int | None:
    """Returns the longest context that takes LongRoPE's short factors, or None without that scaling.

    transformers changes the factors as a sequence grows past it. Cached keys cannot change, so a longer
    context takes the long factors throughout, as in vLLM and llama.cpp.
    """
    with reading("the model's rotary parameters"):
        scaled = (each for each in _all_parameters(config) if each["rope_type"] == "longrope")
        return min((int(each["original_max_position_embeddings"]) for each in scaled), default=None)


def rotary_table(
    config: Any, head_size: int, context: int, device: torch.device, is_partial: bool, layer_type: str | None
) -> Tensor:
    """Returns [positions, rotary dimensions]: the cosines, then the sines."""
    frequencies, gain = _frequencies(config, head_size, is_partial, layer_type, context)
    if not np.isfinite(frequencies).all():
        message = f"the rotary parameters give frequencies that are not finite: {config.rope_parameters}"
        raise LoadError(message)
    circle, positions = Circle(), np.arange(context, dtype=np.float32)[:, None]
    table = torch.empty(context, 2, len(frequencies), dtype=torch.float32, device="cpu")
    count = max(1, _ANGLES // len(frequencies))
    for start in range(0, context, count):
        rows = table.numpy()[start : start + count]
        rows[:, 0], rows[:, 1] = circle.cos_sin(positions[start : start + count] * frequencies)
        rows *= np.float32(gain)
    return table.flatten(1).to(device)


def _parameters(config: Any, layer_type: str | None) -> Any:
    config.standardize_rope_params()  # It takes in the keys that older configurations have at their top.
    return config.rope_parameters[layer_type] if layer_type else config.rope_parameters


def _all_parameters(config: Any) -> list[Any]:
    """Lists one set for the model, or one for each type of layer."""
    whole = _parameters(config, None)
    return [whole] if "rope_type" in whole else [whole[each] for each in set(config.layer_types)]


def _frequencies(
    config: Any, head_size: int, is_partial: bool, layer_type: str | None, context: int = 1
) -> Scaled:
    parameters = _parameters(config, layer_type)
    scaling = parameters["rope_type"]
    if scaling not in SCALINGS:
        raise LoadError(f"the rotary scaling {scaling!r} is not supported; these are: {', '.join(SCALINGS)}")
    # In transformers, a scaling heeds the partial factor even where the architecture does not.
    share = parameters.get("partial_rotary_factor", 1.0) if is_partial or scaling != "default" else 1.0
    dimensions = int(head_size * share)
    if dimensions % 2 or not 0 < dimensions <= head_size or not (is_partial or dimensions == head_size):
        rule = "an even number within the head" if is_partial else "an even head size, and turns all of it"
        raise LoadError(
            f"the rotary parameters turn {dimensions} of a head's {head_size} dimensions; "
            f"this architecture needs {rule}"
        )
    rope = Rope(
        parameters=parameters,
        dimensions=dimensions,
        max_positions=config.max_position_embeddings,
        is_long=context > (short_rope_context(config) or context),
        truncate=config.rope_parameters.get("truncate", True),
    )
    with np.errstate(all="ignore"):  # The caller refuses what is not finite.
        return SCALINGS[scaling](rope)
