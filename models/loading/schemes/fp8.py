"""8-bit floats, with a scale for each block or for the whole tensor.

    weight                             e4m3   [columns, depth]
    weight_scale_inv or weight_scale   float  [blocks of columns, blocks of depth], or one number

The codes are multiplied by the scale under either name.
"""

from typing import ClassVar, Literal

import torch

from .coded import CodedWeight
from .layer import SCALE_DTYPES, SavedLayer
from .options import BlockSize, Options
from .tiles import Tiles

_SCALES = ("weight_scale_inv", "weight_scale")
_UNUSED = ("input_scale", "activation_scale", "act_scale", "output_scale", "prob_scale")
_UNUSED_CACHE = ("kv_scale", "q_scale", "k_scale", "v_scale")


class Fp8(Options):
    name: ClassVar[str] = "fp8"
    parts: ClassVar[frozenset[str]] = frozenset(_SCALES + _UNUSED + _UNUSED_CACHE)

    weight_block_size: BlockSize | None = None
    fmt: Literal["e4m3"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"

    def weight(self, layer: SavedLayer) -> CodedWeight | None:
        if "gate_up_proj_scale_inv" in layer.parts:
            remedy = "Save a tensor for each expert, as save_pretrained does by default."
            raise layer.error("gate_up_proj", f"holds all of a layer's experts in FP8. {remedy}")
        saved = [part for part in _SCALES if part in layer.parts]
        if not saved and not layer.holds_bytes():
            return None
        if len(saved) > 1:
            raise layer.error("weight", f"has both {' and '.join(saved)}; it can have one of them")
        usual = "weight_scale_inv" if self.weight_block_size else "weight_scale"
        return fp8_weight(layer, saved[0] if saved else usual, self.weight_block_size or (-1, -1))


def fp8_weight(layer: SavedLayer, scale_part: str, tile_size: tuple[int, int]) -> CodedWeight:
    columns, depth = layer.check("weight", (torch.float8_e4m3fn,), None, None).shape
    tiles = Tiles(columns, depth, tile_size)
    saved_dtype = tiles.check(layer, scale_part, (*SCALE_DTYPES, torch.float8_e8m0fnu)).dtype
    scale_dtype = saved_dtype if saved_dtype in SCALE_DTYPES else torch.float32
    return CodedWeight(
        columns=columns,
        depth=depth,
        bits=8,
        group=tiles.group,
        scale_dtype=scale_dtype,
        read_packed=lambda: layer["weight"].view(torch.uint8),
        unpack=lambda packed, rows: packed[rows].numpy(),
        read_scales=lambda: tiles.by_channel(layer[scale_part].to(scale_dtype)),
        e4m3=True,
    )
