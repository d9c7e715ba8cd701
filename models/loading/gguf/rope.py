"""A GGUF model's rotary scaling, as transformers' `rope_parameters`."""

import math
from typing import Any

from ...errors import LoadError
from ...repeatable import log
from .header import Header
from .metadata import Metadata
from .stored import FLOAT_TYPES, MappedFile, StoredTensor

FACTORS = "rope_freqs.weight"  # Llama 3's scaling is stored as a divisor for each frequency.


def rope_parameters(metadata: Metadata, context: int, dimensions: int) -> dict[str, Any]:
    kind = metadata.get("rope.scaling.type", "linear")
    has_factors = FACTORS in metadata.header.tensors
    if kind not in ("none", "linear", "yarn") or (kind == "yarn" and has_factors):
        raise metadata.refusal("rope.scaling.type", f"Headrace runs linear, and yarn without {FACTORS}")
    factor = metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 0))
    factor = 1.0 if kind == "none" or not factor else factor
    original = metadata.size("rope.scaling.original_context_length", context, least=0) or context
    scaling: dict[str, Any] = {"rope_type": "default"}
    if has_factors:
        divisors = [each * factor for each in _factors(metadata.header, dimensions // 2)]
        scaling = _divided(divisors, context)
    elif kind == "yarn":
        scaling = _yarn(metadata, factor, original)
    elif factor != 1:
        scaling = {"rope_type": "linear", "factor": factor}
    return scaling | {"rope_theta": metadata.number("rope.freq_base", 10_000)}


def _divided(divisors: list[float], context: int) -> dict[str, Any]:
    """Within its original context and without a gain, LongRoPE only divides each frequency."""
    return {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "original_max_position_embeddings": context,
        "factor": 1.0,
        "attention_factor": 1.0,
    }


def _yarn(metadata: Metadata, factor: float, original: int) -> dict[str, Any]:
    scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    for name in ("beta_fast", "beta_slow"):
        if (key := f"rope.scaling.yarn_{name}") in metadata:
            scaling[name] = metadata.number(key)
    if (gain := metadata.number("rope.scaling.attn_factor", 1)) != 1:
        scaling["attention_factor"] = gain * (1 + 0.1 * log(max(factor, 1)))
    return scaling


def _factors(header: Header, count: int) -> list[float]:
    info = header.tensors[FACTORS]
    if info.shape == (count,) and info.type in FLOAT_TYPES:
        factors: list[float] = StoredTensor.whole(info, MappedFile(info.path)).floats().tolist()
        if all(0 < each < math.inf for each in factors):
            return factors
    raise LoadError(f"tensor {FACTORS!r} in {info.path} has to hold {count:,} positive numbers")
