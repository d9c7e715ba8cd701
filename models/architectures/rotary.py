"""Rotary position tables, with the scaling that a configuration asks for."""

from typing import Any

import torch
from torch import Tensor

from ..errors import LoadError

_SCALINGS = ("linear", "dynamic", "yarn", "longrope", "llama3")


def fixed_context(config: Any) -> int:
    """How far the frequencies stay the same.

    Past it, `dynamic` and `longrope` change them for the whole sequence, so cached keys would be wrong.
    """
    parameters = config.rope_parameters
    if parameters["rope_type"] == "longrope":
        return int(parameters["original_max_position_embeddings"])
    return int(config.max_position_embeddings)


def rotary_table(config: Any, head_size: int, positions: int) -> Tensor:
    """[positions, head_size]: the cosines, then the sines."""
    frequencies, gain = _frequencies(config, head_size)
    if 2 * len(frequencies) != head_size:
        raise LoadError(
            f"the rotary parameters turn {2 * len(frequencies)} of a head's {head_size} dimensions; "
            "this architecture needs an even head size, and turns all of it"
        )
    if not frequencies.isfinite().all():
        raise LoadError(
            f"the rotary parameters give frequencies that are not finite: {config.rope_parameters}"
        )
    angles = torch.outer(torch.arange(positions, dtype=torch.float32, device="cpu"), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * gain


def _frequencies(config: Any, head_size: int) -> tuple[Tensor, float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaling = config.rope_parameters["rope_type"]
    if scaling == "default":
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32, device="cpu") / head_size
        return 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    if scaling not in _SCALINGS:
        raise LoadError(f"the rotary scaling {scaling!r} is not supported; these are: {', '.join(_SCALINGS)}")
    frequencies, gain = ROPE_INIT_FUNCTIONS[scaling](config, torch.device("cpu"))
    return frequencies, gain
