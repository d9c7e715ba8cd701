"""Rotary position tables, with the scaling that a configuration asks for."""

from typing import Any

import torch
from torch import Tensor

from ..errors import LoadError

_SCALINGS = ("linear", "dynamic", "yarn", "longrope", "llama3")


def fixed_rope_context(config: Any, layer_type: str | None = None) -> int:
    """Returns the longest context over which the frequencies stay the same.

    Past it, `dynamic` and `longrope` change them for the whole sequence, so cached keys would be wrong.
    """
    parameters = _parameters(config, layer_type)
    if parameters["rope_type"] == "longrope":
        return int(parameters["original_max_position_embeddings"])
    return int(config.max_position_embeddings)


def rotary_table(
    config: Any, head_size: int, context: int, device: torch.device, is_partial: bool, layer_type: str | None
) -> Tensor:
    """Returns [positions, rotary dimensions]: the cosines, then the sines."""
    share = _parameters(config, layer_type).get("partial_rotary_factor", 1.0) if is_partial else 1.0
    rotary_dim = int(head_size * share)
    frequencies, gain = _frequencies(config, rotary_dim, layer_type)
    if 2 * len(frequencies) != rotary_dim or not 0 < rotary_dim <= head_size:
        rule = "an even number within the head" if is_partial else "an even head size, and turns all of it"
        raise LoadError(
            f"the rotary parameters turn {rotary_dim if is_partial else 2 * len(frequencies)} of a head's "
            f"{head_size} dimensions; this architecture needs {rule}"
        )
    if not frequencies.isfinite().all():
        message = f"the rotary parameters give frequencies that are not finite: {config.rope_parameters}"
        raise LoadError(message)
    angles = torch.outer(torch.arange(context, dtype=torch.float32, device="cpu"), frequencies)
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * gain).to(device)


def _parameters(config: Any, layer_type: str | None) -> Any:
    return config.rope_parameters[layer_type] if layer_type else config.rope_parameters


def _frequencies(config: Any, rotary_dim: int, layer_type: str | None) -> tuple[Tensor, float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = _parameters(config, layer_type)
    scaling = parameters["rope_type"]
    if scaling == "default":
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32, device="cpu") / rotary_dim
        return 1.0 / parameters["rope_theta"] ** exponents, 1.0
    if scaling not in _SCALINGS:
        raise LoadError(f"the rotary scaling {scaling!r} is not supported; these are: {', '.join(_SCALINGS)}")
    frequencies, gain = ROPE_INIT_FUNCTIONS[scaling](config, torch.device("cpu"), layer_type=layer_type)
    return frequencies, gain
