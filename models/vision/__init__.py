"""Image encoders, by the `model_type` of their checkpoint. Only loading one imports pillow."""

from collections.abc import Callable

import torch

from ..loading.checkpoint import Checkpoint
from .idefics3 import Idefics3, SmolVLM
from .interface import ImageEncoder

ENCODERS: dict[str, Callable[[Checkpoint, torch.device, torch.dtype], ImageEncoder]] = {
    "idefics3": Idefics3,
    "smolvlm": SmolVLM,
}
