"""The engine's options under their HTTP names."""

from collections.abc import Mapping
from typing import Any

from ...pipeline import GenerationConfig, InvalidRequest

HTTP_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "num_return_sequences": "n"}

_EMBEDDED_ONLY = ("logits_processors", "top_logprobs", "prompt_logprobs")
_PYTHON_NAMES = {
    HTTP_NAMES.get(name, name): name for name in GenerationConfig.model_fields if name not in _EMBEDDED_ONLY
}


def engine_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses a field that is not an option."""
    for name in fields:
        if name not in _PYTHON_NAMES:
            raise InvalidRequest(f"{name[:100]!r} is not a field of this request")
    return {_PYTHON_NAMES[name]: value for name, value in fields.items()}
