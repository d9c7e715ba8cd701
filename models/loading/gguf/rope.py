"""A GGUF model's rotary scaling, as transformers' `rope_parameters`."""

import math
from typing import Any

from ...errors import LoadError
from ...repeatable import log
from .header import Header
from .metadata import Metadata
from .stored import FLOAT_TYPES, MappedFile, StoredTensor

# No published model of these architectures has more. A file of any size could claim a huge rotary table.
MAX_CONTEXT = 1 << 22
_MAX_ROTARY_NUMBERS = 1 << 28
# Llama 3's scaling and LongRoPE are stored as divisors for each frequency.
_FREQS, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"


def factor_tensors(header: Header) -> set[str]:
    """Names the tensors that `rope_parameters` reads, if the file has them."""
    return {_SHORT, _LONG} if _has_longrope(header) else {_FREQS}


def rope_parameters(metadata: Metadata, context: int, dimensions: int) -> dict[str, Any]:
    scaling = _longrope if _has_longrope(metadata.header) else _fixed_scaling
    return scaling(metadata, context, dimensions) | {"rope_theta": metadata.number("rope.freq_base", 10_000)}


def most_positions(dimensions: int) -> int:
    return min(MAX_CONTEXT, _MAX_ROTARY_NUMBERS // dimensions)


def original_context(metadata: Metadata, context: int, dimensions: int) -> int:
    key = "rope.scaling.original_context_length"
    return metadata.size(key, context, least=0, most=most_positions(dimensions)) or context


def _has_longrope(header: Header) -> bool:
    return _SHORT in header.tensors and _LONG in header.tensors


def _longrope(metadata: Metadata, context: int, dimensions: int) -> dict[str, Any]:
    metadata.expect("rope.scaling.type", "longrope")
    original = original_context(metadata, context, dimensions)
    return {
        "rope_type": "longrope",
        "short_factor": _factors(metadata.header, _SHORT, dimensions // 2),
        "long_factor": _factors(metadata.header, _LONG, dimensions // 2),
        "original_max_position_embeddings": original,
        "factor": max(context / original, 1.0),
        "attention_factor": metadata.number("rope.scaling.attn_factor", 1),
    }


def _fixed_scaling(metadata: Metadata, context: int, dimensions: int) -> dict[str, Any]:
    kind = metadata.get("rope.scaling.type", "linear")
    has_factors = _FREQS in metadata.header.tensors
    if kind not in ("none", "linear", "yarn") or (kind == "yarn" and has_factors):
        rule = f"Headrace runs linear, yarn without {_FREQS}, and longrope with {_SHORT} and {_LONG}"
        raise metadata.refusal("rope.scaling.type", rule)
    factor = metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 0))
    factor = 1.0 if kind == "none" or not factor else factor
    original = original_context(metadata, context, dimensions)
    if has_factors:
        return _divided(
            [each * factor for each in _factors(metadata.header, _FREQS, dimensions // 2)], context
        )
    if kind == "yarn":
        if factor * original > (most := most_positions(dimensions)):
            raise metadata.refusal("rope.scaling.factor", f"it lengthens the context past {most:,}")
        return _yarn(metadata, factor, original)
    return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}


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


def _factors(header: Header, name: str, count: int) -> list[float]:
    info = header.tensors[name]
    if info.shape == (count,) and info.type in FLOAT_TYPES:
        factors: list[float] = StoredTensor.whole(info, MappedFile(info.path)).floats().tolist()
        if all(0 < each < math.inf for each in factors):
            return factors
    raise LoadError(f"tensor {name!r} in {info.path} has to hold {count:,} positive numbers")
