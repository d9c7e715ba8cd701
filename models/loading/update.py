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
from .checkpoint import Checkpoint, TensorFiles, read_scheme, reading
from .gguf.checkpoint import open_gguf
from .gguf.sources import find_local_gguf
from .schemes.interface import Scheme
from .schemes.tensors import SchemeTensors
from .weights import Weights

NewWeights = str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

# These change a model's answers, and do not show in the names and shapes of its tensors.
ARITHMETIC_OPTIONS = (
    "model_type",
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_act",
    "activation_function",
    "rms_norm_eps",
    "layer_norm_epsilon",
    "rope_parameters",
    "sliding_window",
    "layer_types",
    "scale_attn_weights",
    "scale_attn_by_inverse_layer_idx",
    "hidden_activation",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "num_experts_per_tok",
    "norm_topk_prob",
    "routed_scaling_factor",
    "n_group",
    "topk_group",
    "linear_num_key_heads",
)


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
        new = open_gguf(file)
        _check_config(file, new.config, checkpoint.config)
        return new.decoder_tensors()
    named, scheme = dict(TensorFiles(path)), checkpoint.scheme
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
    for name in ARITHMETIC_OPTIONS:
        theirs, ours = getattr(new, name, None), getattr(config, name, None)
        if theirs != ours:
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
