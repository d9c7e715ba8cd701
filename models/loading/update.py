"""New weights for a loaded model: gathered and checked before any of the old ones is touched."""

import os
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import LoadError
from ..quantization.saved import Saved
from .checkpoint import Checkpoint, read_scheme, read_tensors, reading
from .gguf.sources import find_local_gguf
from .opening import open_file
from .options import arithmetic_options, check_general_options
from .schemes.interface import Scheme
from .schemes.tensors import SchemeTensors
from .weights import Weights

NewWeights = str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


def checked_update(source: NewWeights, weights: Weights, checkpoint: Checkpoint) -> Mapping[str, Saved]:
    """Returns tensors that fit `weights`. Files are all opened here, so they may go afterwards."""
    if isinstance(source, str | os.PathLike):
        tensors = _saved_tensors(Path(source).expanduser(), checkpoint)
    else:
        tensors = _decoder_tensors(_named_tensors(source), checkpoint.scheme, checkpoint)
    if unused := weights.check(tensors):
        raise LoadError(f"the model has no place for {len(unused):,} of the tensors, such as {unused[0]!r}")
    return tensors


def _saved_tensors(path: Path, checkpoint: Checkpoint) -> Mapping[str, Saved]:
    from transformers import AutoConfig

    if file := find_local_gguf(str(path)):
        new = open_file(file)
        _check_config(file, new.config, checkpoint.config)
        return new.decoder_tensors()
    named, scheme = dict(read_tensors(path)), checkpoint.scheme
    if (path / "config.json").exists():
        scheme = read_scheme(path)
        with reading(path / "config.json"):
            config = AutoConfig.from_pretrained(path, trust_remote_code=False).get_text_config()
        _check_config(path / "config.json", config, checkpoint.config)
    return _decoder_tensors(named, scheme, checkpoint)


def _decoder_tensors(
    named: Mapping[str, Tensor], scheme: Scheme | None, checkpoint: Checkpoint
) -> Mapping[str, Saved]:
    if scheme:
        return SchemeTensors(named, scheme, checkpoint.decoder_name)
    renamed = ((checkpoint.decoder_name(given), tensor) for given, tensor in named.items())
    return {name: tensor for name, tensor in renamed if name}


def _check_config(path: Path, new: Any, config: Any) -> None:
    check_general_options(new)
    for name, ours in arithmetic_options(config).items():
        if (theirs := getattr(new, name, None)) != ours:
            raise LoadError(f"{path} has {name} of {theirs!r}, and the engine {ours!r}. Open a new engine.")


def _named_tensors(source: object) -> dict[str, Tensor]:
    remedy = "Give a folder, a state_dict() or named_parameters()."
    if not isinstance(source, Iterable):
        raise LoadError(f"the weights are a {type(source).__name__}. {remedy}")
    tensors: dict[str, Tensor] = {}
    for pair in source.items() if isinstance(source, Mapping) else source:
        match pair:
            case (str() as name, Tensor() as tensor):
                # DistributedDataParallel and torch.compile put these before a name.
                name = ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))
            case _:
                raise LoadError(f"{reprlib.repr(pair)} is not a name and a tensor. {remedy}")
        if name in tensors:
            raise LoadError(f"tensor {name!r} is given twice")
        tensors[name] = tensor = tensor.detach()
        if tensor.is_meta or tensor.layout != torch.strided or type(tensor) is not Tensor:
            raise LoadError(f"tensor {name!r} is sharded, sparse or without data. Give a whole, plain one.")
    return tensors
