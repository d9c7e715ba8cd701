"""Image encoders, by the `model_type` of their checkpoint. Only loading one imports pillow."""

from .idefics3 import Idefics3, SmolVLM

ENCODERS = {"idefics3": Idefics3, "smolvlm": SmolVLM}
