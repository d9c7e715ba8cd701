"""The architectures, by the `model_type` of their configuration."""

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
