"""Reads tensors from a GGUF file, and keeps few of its pages in the process."""

import mmap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from ...errors import LoadError
from ...quantization.formats import Encoded
from ...quantization.saved import QuantizedTensor, Saved
from ..checkpoint import reading
from .header import TensorInfo
from .repack import REPACKINGS, Bytes

Indices = NDArray[np.int64]

FLOAT_TYPES = {
    Type.F32: torch.float32,
    Type.F16: torch.float16,
    Type.BF16: torch.bfloat16,
    Type.F64: torch.float64,
}
_KEPT_BYTES = 16 << 20
_PIECE_WEIGHTS = 1 << 19  # So many are repacked at a time, which keeps them in the processor's cache.


class MappedFile:
    """The mapping lasts as long as any of its tensors, so the file may be deleted meanwhile."""

    def __init__(self, path: Path) -> None:
        with reading(path), path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._given_bytes = 0

    def rows(self, info: TensorInfo, rows: range | Indices) -> Bytes:
        if self._given_bytes > _KEPT_BYTES:
            self._mapping.madvise(mmap.MADV_DONTNEED)  # Pages that are still needed come back by themselves.
            self._given_bytes = 0
        self._given_bytes += len(rows) * info.row_bytes
        with reading(info.path):
            whole = np.frombuffer(self._mapping, np.uint8, info.nbytes, info.start).reshape(info.rows, -1)
        return whole[rows.start : rows.stop] if isinstance(rows, range) else whole[rows]


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """It stands for some rows of a file's tensor, in any order. A stack of experts is one long matrix."""

    info: TensorInfo
    file: MappedFile
    rows: range | Indices

    @classmethod
    def whole(cls, info: TensorInfo, file: MappedFile) -> Self:
        return cls(info, file, range(info.rows))

    def __getitem__(self, rows: slice | Indices) -> Self:
        return replace(self, rows=self.rows[rows] if isinstance(rows, slice) else np.asarray(self.rows)[rows])

    def saved(self) -> Saved:
        """A quantised matrix stays so, and is not read yet."""
        if self.info.type in FLOAT_TYPES or len(self.info.shape) == 1:
            return self.floats()
        return self._quantized()

    def floats(self) -> Tensor:
        if dtype := FLOAT_TYPES.get(self.info.type):
            values = torch.from_numpy(self.file.rows(self.info, self.rows)).view(dtype)
        else:
            values = self._quantized().decode()
        return values[0] if len(self.info.shape) == 1 else values

    def _quantized(self) -> QuantizedTensor:
        format, depth = REPACKINGS[self.info.type].format, self.info.shape[-1]
        return QuantizedTensor(format=format, columns=len(self.rows), depth=depth, read=self._repacked)

    def _repacked(self) -> Encoded:
        info, repacking = self.info, REPACKINGS[self.info.type]
        encoded = repacking.format.empty(len(self.rows), info.shape[-1], torch.device("cpu"))
        targets = {name: tensor.numpy() for name, tensor in encoded.items()}
        step = max(1, _PIECE_WEIGHTS // info.shape[-1])
        for start in range(0, len(self.rows), step):
            piece = slice(start, start + step)
            blocks = self.file.rows(info, self.rows[piece]).reshape(-1, GGML_QUANT_SIZES[info.type][1])
            with np.errstate(all="ignore"):  # What is not finite is refused below.
                converted = repacking.convert(blocks)
            for name, array in converted.items():
                targets[name][piece].reshape(array.shape)[:] = array
        if not all(each.isfinite().all() for each in encoded.values() if each.is_floating_point()):
            problem = f"tensor {info.name!r} has scales that are not finite"
            raise LoadError(f"{info.path} is damaged: {problem}. Download it again.")
        return encoded
