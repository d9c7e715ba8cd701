"""The architectures, by the `model_type` of their configuration."""

from ..checkpoint import Composite
from .decoder import Decoder
from .gpt2 import GPT2
from .llama import Llama, Mistral, Qwen2, Qwen3

ARCHITECTURES: dict[str, type[Decoder]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gpt2": GPT2,
}

_IDEFICS3 = Composite(text="text_model.", others=("vision_model.", "connector."))

# Checkpoints that hold one of those decoders beside other parts.
COMPOSITES: dict[str, Composite] = {"idefics3": _IDEFICS3, "smolvlm": _IDEFICS3}
