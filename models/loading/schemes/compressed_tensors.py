"""compressed-tensors, as LLM Compressor saves it.

    weight_packed       int32         [columns, depth * bits / 32], in pack-quantized
    weight_shape        int64         [2], with it: columns and depth
    weight              int8 or e4m3  [columns, depth], in the other formats
    weight_scale        float         a number for each tile
    weight_zero_point   int8          the same, or int32, packed along the output channels
    weight_g_idx        int32         [depth]: each input's group

Packed numbers are raised by half of their range, and the others are signed.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import AfterValidator, StrictBool, StrictInt, model_validator
from torch import Tensor

from .coded import CodedWeight
from .fp8 import fp8_weight
from .layer import SCALE_DTYPES, SavedLayer, symmetric, with_groups
from .options import Absent, AnyCase, BlockSize, GroupSize, Options, check_pattern
from .tiles import Tiles
from .words import WORD, Codes, unpack_words, words_for

Format = Literal["pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "dense"]
Number = Annotated[Literal["int", "float"], AnyCase]

_WEIGHT_PARTS = frozenset(f"weight_{each}" for each in ("packed", "shape", "scale", "zero_point", "g_idx"))
_UNUSED = {f"{of}_{each}" for of in ("input", "output", "q", "k", "v") for each in ("scale", "zero_point")}
_EMBEDDINGS = ("embed_tokens", "wte", "wpe")


def _check_target(target: str) -> str:
    if target.startswith("re:"):
        check_pattern(target.removeprefix("re:"))
    return target


class WeightOptions(Options):
    type: Number = "int"
    num_bits: Literal[2, 3, 4, 8] = 8
    strategy: Annotated[Literal["tensor", "channel", "group", "block"] | None, AnyCase] = None
    symmetric: StrictBool = True
    group_size: GroupSize | None = None
    block_structure: BlockSize | None = None
    actorder: str | bool | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "float" and (self.num_bits != 8 or not self.symmetric):
            raise ValueError(f"weights of FP{self.num_bits} are not read, but only symmetric ones of FP8")
        if (self.strategy == "group" and not self.group_size) or (
            self.strategy == "block" and not self.block_structure
        ):
            raise ValueError(f"the strategy {self.strategy!r} needs a size")
        return self

    @property
    def tile_size(self) -> tuple[int, int]:
        if self.strategy == "block" and self.block_structure:
            return self.block_structure
        if self.strategy in ("group", None) and self.group_size:
            return 1, self.group_size
        return (1, -1) if self.strategy == "channel" else (-1, -1)


class ActivationOptions(Options):
    num_bits: StrictInt = 8


class ConfigGroup(Options):
    format: Format | None = None
    targets: list[Annotated[str, AfterValidator(_check_target)]]
    weights: WeightOptions | None = None
    input_activations: ActivationOptions | None = None


class Sparsity(Options):
    format: Literal["dense"] = "dense"  # The zeros are then saved like any other weight.


class CompressedTensors(Options):
    """Its `ignore` is not needed, since a layer's tensors show whether it is quantised."""

    parts: ClassVar[frozenset[str]] = _WEIGHT_PARTS | _UNUSED

    format: Literal[Format, "mixed-precision"]
    config_groups: dict[str, ConfigGroup] | None = None
    sparsity_config: Sparsity | None = None
    transform_config: Absent = None
    moe_sparsity_config: Absent = None

    @property
    def name(self) -> str:
        kinds = set()
        for group in (self.config_groups or {}).values():
            activations = group.input_activations.num_bits if group.input_activations else 16
            if weights := group.weights:
                kinds.add("FP8" if weights.type == "float" else f"W{weights.num_bits}A{activations}")
        return f"compressed-tensors {'+'.join(sorted(kinds))}".rstrip()

    def weight(self, layer: SavedLayer) -> CodedWeight | None:
        if _WEIGHT_PARTS.isdisjoint(layer.parts) and not layer.holds_bytes():
            return None
        options = self._options_of(layer)
        if options.type == "float":
            weight = fp8_weight(layer, "weight_scale", options.tile_size)
        else:
            weight = _integer_weight(layer, options)
        if "weight_g_idx" not in layer.parts and options.actorder not in (True, "group", "dynamic"):
            return weight
        # A layer that was never calibrated still has -1 for every input.
        return weight if (layer["weight_g_idx"] == -1).all() else with_groups(weight, layer, "weight_g_idx")

    @cached_property
    def _targets(self) -> dict[str, WeightOptions]:
        groups = (self.config_groups or {}).values()
        return {_plain(target): each.weights for each in groups if each.weights for target in each.targets}

    @cached_property
    def _patterns(self) -> list[str]:
        return sorted(target for target in self._targets if target.startswith("re:"))

    def _options_of(self, layer: SavedLayer) -> WeightOptions:
        """A layer's own name comes first, then a pattern, and then its class."""
        patterns = (each for each in self._patterns if re.match(each.removeprefix("re:"), layer.name))
        kind = "Embedding" if layer.name.endswith(_EMBEDDINGS) else "Linear"
        for target in (_plain(layer.name), *patterns, kind):
            if target in self._targets:
                return self._targets[target]
        raise layer.error(
            "weight", "is quantised, but none of quantization_config's config_groups targets it"
        )


def _plain(name: str) -> str:
    """Removes what differs between the name of a module and that of its saved tensors."""
    return re.sub(r"^((language_)?model\.)+", "", name)


def _integer_weight(layer: SavedLayer, options: WeightOptions) -> CodedWeight:
    bits = options.num_bits
    unpack: Callable[[Tensor], Codes]
    if "weight" in layer.parts:
        part, unpack = "weight", partial(_raised, bits=bits)
        columns, depth = _check_signed(layer, part, bits, layer.check(part, (torch.int8,), None, None)).shape
    else:
        part = "weight_packed"
        columns, depth = layer.check("weight_shape", (torch.int32, torch.int64), 2).tolist()
        layer.check(part, WORD, columns, words_for(depth, bits))
        unpack = partial(unpack_words, bits=bits, count=depth)
    tiles = Tiles(columns, depth, options.tile_size)
    weight = CodedWeight(
        columns=columns,
        depth=depth,
        bits=bits,
        group=tiles.group,
        scale_dtype=tiles.check(layer, "weight_scale", SCALE_DTYPES).dtype,
        read_packed=lambda: layer[part],
        unpack=lambda packed, rows: unpack(packed[rows]),
        read_scales=lambda: tiles.by_channel(layer["weight_scale"]),
    )
    if options.symmetric and "weight_zero_point" not in layer.parts:
        return weight
    weight = replace(weight, read_zeros=_zeros_reader(layer, tiles, bits))
    return symmetric(weight, layer, "weight_zero_point", "symmetric") if options.symmetric else weight


def _zeros_reader(layer: SavedLayer, tiles: Tiles, bits: int) -> Callable[[], Codes]:
    part = "weight_zero_point"
    if layer[part].dtype in WORD:
        layer.check(part, WORD, words_for(tiles.columns, bits), tiles.shape[1])
        return lambda: unpack_words(layer[part].T, bits, tiles.columns).T
    _check_signed(layer, part, bits, tiles.check(layer, part, (torch.int8,)))
    return lambda: _raised(tiles.by_channel(layer[part]), bits)


def _check_signed(layer: SavedLayer, part: str, bits: int, numbers: Tensor) -> Tensor:
    """A number of more bits would spill into its neighbour once it is packed."""
    if bits < 8 and not -(1 << bits - 1) <= int(numbers.min()) <= int(numbers.max()) < 1 << bits - 1:
        raise layer.error(part, f"has numbers of more than the {bits} bits that num_bits gives it")
    return numbers


def _raised(signed: Tensor, bits: int) -> Codes:
    codes: Codes = signed.numpy().view(np.uint8) + (1 << bits - 1)
    return codes
