"""What a scheme is asked, and what it is given."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from ...errors import LoadError
from .coded import CodedWeight

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True, slots=True)
class SavedLayer:
    """The tensors whose names differ only after the last dot, which is where a part's name starts."""

    name: str
    tensors: Mapping[str, Tensor]  # These are all of the checkpoint's.
    parts: Collection[str]

    def __getitem__(self, part: str) -> Tensor:
        if part not in self.parts:
            raise LoadError(f"the checkpoint has no tensor '{self.name}.{part}', which its scheme needs")
        return self.tensors[f"{self.name}.{part}"]

    def check(self, part: str, dtypes: Collection[torch.dtype], *shape: int | None) -> Tensor:
        """Returns a part that has one of these dtypes, and this shape. None stands for any size but 0."""
        tensor = self[part]
        if tensor.dtype not in dtypes:
            raise self.error(part, f"is {tensor.dtype}; its scheme needs {' or '.join(map(str, dtypes))}")
        found = tuple(tensor.shape)
        if len(found) != len(shape) or 0 in found:
            raise self.error(part, f"is {found}; its scheme needs {len(shape)} axes, none of them empty")
        needed = tuple(own if size is None else size for own, size in zip(found, shape, strict=True))
        if found != needed:
            raise self.error(part, f"is {found}; quantization_config and the layer's size make it {needed}")
        return tensor

    def error(self, part: str, problem: str) -> LoadError:
        return LoadError(f"tensor '{self.name}.{part}' {problem}")


class Scheme(Protocol):
    # These parts give way to the layer's `weight`. Some are of no use here, such as scales of activations.
    parts: ClassVar[frozenset[str]]

    @property
    def name(self) -> str:
        """What the engine reports as `quantize`."""

    def weight(self, layer: SavedLayer) -> CodedWeight | None:
        """Checks a layer's tensors, and reads only small ones. Returns None if it is not quantised."""
