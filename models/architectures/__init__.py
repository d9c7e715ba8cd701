"""The architectures, by the `model_type` of their configuration."""

from ..loading.checkpoint import Composite
from .decoder import Decoder
from .gemma3 import Gemma3
from .gpt2 import GPT2
from .llama import Llama, Mistral, Qwen2, Qwen3
from .moe import Glm4Moe, Qwen3Moe
from .qwen3_5 import Qwen35

ARCHITECTURES: dict[str, type[Decoder]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5_text": Qwen35,
    "glm4_moe": Glm4Moe,
    "gemma3_text": Gemma3,
    "gpt2": GPT2,
}

_IDEFICS3 = Composite(text="text_model.", others=("vision_model.", "connector."))

# These checkpoints hold one of those decoders beside other parts.
COMPOSITES: dict[str, Composite] = {
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "gemma3": Composite(text="language_model.", others=("vision_tower.", "multi_modal_projector.")),
    "qwen3_5": Composite(text="language_model.", others=("visual.",)),
}
