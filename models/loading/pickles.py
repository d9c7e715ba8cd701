"""Reads the pickled tensors of `pytorch_model.bin`, and runs none of a pickle's code."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..errors import LoadError

_REMEDY = "Download it again, or save the model as safetensors."


def read_pickle(path: Path) -> dict[str, Tensor]:
    """Maps the file. One from before torch 1.6 is no archive, and is read whole."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:  # Its message advises to run the file's code.
        raise LoadError(f"{path} is damaged, or holds other things than tensors. {_REMEDY}") from None
    if not isinstance(saved, Mapping):
        raise LoadError(f"{path} holds a {type(saved).__name__}, and not tensors by name. {_REMEDY}")
    for name, value in saved.items():
        if not (isinstance(name, str) and _is_plain_tensor(value)):
            raise LoadError(f"{path} holds {name!r}, which is not a plain tensor with a name. {_REMEDY}")
    return {name: tensor.detach() for name, tensor in saved.items()}


def _is_plain_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
