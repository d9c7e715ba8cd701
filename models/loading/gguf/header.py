"""A GGUF file's header: its metadata, and where its tensors lie. Nothing that it claims is trusted."""

import math
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

from ...errors import LoadError
from ..checkpoint import reading

# These are several times what the largest published models need, and bound the time and memory of reading.
_MAX_HEADER_BYTES = 1 << 27
_MAX_KEYS = 1 << 13
_MAX_TENSORS = 1 << 15
_MAX_ARRAY_ENTRIES = 1 << 22  # This counts all arrays together.
_MAX_DIMENSIONS = 4

_VERSIONS = (2, 3)
_LENGTH = struct.Struct("<Q")
_IMPOSTORS = {
    b"version https://git-lfs": "a git-lfs pointer. Fetch the file itself with `git lfs pull`",
    b"<": "a web page. Download the file itself, and not the page that shows it",
    b"lmgg": "in the GGML format that came before GGUF. Download a GGUF of the model",
    b"tjgg": "in the GGML format that came before GGUF. Download a GGUF of the model",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorInfo:
    path: Path
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # This is in torch's order, so the inputs of a matrix come last.
    start: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // weights * size

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


@dataclass(frozen=True, slots=True)
class Header:
    path: Path
    metadata: dict[str, Any]  # The values are plain numbers, strings and lists.
    tensors: dict[str, TensorInfo]


def read_header(path: Path) -> Header:
    with reading(path):
        _check_signature(path)
        reader = _Reader(path)
    return Header(path, reader.metadata, reader.infos)


def _check_signature(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64)
    if not start.startswith(b"GGUF"):
        for signature, what in _IMPOSTORS.items():
            if start.lstrip().startswith(signature):
                raise LoadError(f"{path} is {what}.")
        found = f"starts with {start[:4]!r}" if start else "is empty"
        raise LoadError(f"{path} is not a GGUF file: it {found}. Give a GGUF file or a checkpoint's folder.")
    if len(start) < 8:
        return  # The reader reports it as cut short.
    if int.from_bytes(start[4:8], "big") in _VERSIONS:
        raise LoadError(f"{path} is big-endian. Use a little-endian copy, as gguf-convert-endian makes.")
    if (version := int.from_bytes(start[4:8], "little")) not in _VERSIONS:
        raise LoadError(f"{path} has GGUF version {version}; Headrace reads versions 2 and 3.")


class _Reader(GGUFReader):
    """Adds bounds to the package's reader, and takes an array whole where it would take entry by entry."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries = 0
        self._values: list[Any] = []
        self.metadata: dict[str, Any] = {}
        self.infos: dict[str, TensorInfo] = {}
        super().__init__(path)

    def _damaged(self, problem: str) -> LoadError:
        return LoadError(f"{self._path} is damaged: {problem}. Download it again.")

    def _check_count(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise self._damaged(f"its header claims {count:,} {what}")

    def _check_end(self, end: int, what: str) -> None:
        if end > len(self.data):
            problem = f"it has {len(self.data):,} bytes, and {what} would end at {end:,}"
            raise LoadError(f"{self._path} is cut short or damaged: {problem}. Download it again.")

    def _check_header_end(self, end: int) -> None:
        self._check_end(end, "its header")
        self._check_count(end, _MAX_HEADER_BYTES, "bytes for itself")

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        self._check_header_end(offset + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _build_fields(self, offs: int, count: int) -> int:
        self._check_count(count, _MAX_KEYS, "keys")
        known = len(self.fields)
        end = super()._build_fields(offs, count)
        self.metadata = dict(zip(list(self.fields)[known:], self._values, strict=True))
        return end

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        kind = GGUFValueType(int(raw_type))
        if kind == GGUFValueType.ARRAY:
            value, end = self._array(orig_offs)
            self._values.append(value)
            return end - orig_offs, [], [], [kind]
        size, parts, indices, types = super()._get_field_parts(orig_offs, raw_type)
        if kind == GGUFValueType.STRING:
            self._values.append(parts[-1].tobytes().decode())
        elif (
            kind == GGUFValueType.FLOAT32
        ):  # The shortest decimal is the number that the model's author gave.
            self._values.append(float(str(parts[-1][0])))
        else:
            self._values.append(parts[-1].item())
        return size, parts, indices, types

    def _array(self, offset: int) -> tuple[list[Any], int]:
        """Returns the entries, and the offset that follows them."""
        kind = GGUFValueType(self._get(offset, np.uint32).item())
        count = self._get(offset + 4, np.uint64).item()
        self._entries += count
        self._check_count(self._entries, _MAX_ARRAY_ENTRIES, "entries in its arrays")
        if kind == GGUFValueType.ARRAY:
            raise self._damaged("its header nests arrays")
        if kind == GGUFValueType.STRING:
            return self._strings(offset + 12, count)
        numbers = self._get(offset + 12, self.gguf_scalar_to_np[kind], count)
        return numbers.tolist(), offset + 12 + numbers.nbytes

    def _strings(self, offset: int, count: int) -> tuple[list[str], int]:
        header, strings = self.data[:_MAX_HEADER_BYTES].data, []
        for _ in range(count):
            start = end = offset + _LENGTH.size
            if start <= len(header):
                end += _LENGTH.unpack_from(header, offset)[0]
            if end > len(header):
                self._check_header_end(end)
            strings.append(str(header[start:end], "utf-8"))
            offset = end
        return strings, offset

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        self._check_count(count, _MAX_TENSORS, "tensors")
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        for field in fields:
            if field.name in self.infos:
                raise self._damaged(f"it has tensor {field.name!r} twice")
            self.infos[field.name] = self._info(field, int(start_offs))
        for first, second in pairwise(sorted(self.infos.values(), key=lambda info: info.start)):
            if first.start + first.nbytes > second.start:
                raise self._damaged(f"tensors {first.name!r} and {second.name!r} overlap")

    def _info(self, field: ReaderField, data_start: int) -> TensorInfo:
        sizes, number, offset = field.parts[3], field.parts[4].item(), field.parts[5].item()
        tensor = f"tensor {field.name[:100]!r}"
        if not 0 < len(sizes) <= _MAX_DIMENSIONS:
            raise self._damaged(f"{tensor} has {len(sizes):,} dimensions")
        if number not in GGML_QUANT_SIZES:
            problem = f"{tensor} in {self._path} has the unknown type {number}"
            raise LoadError(f"{problem}. Use another quantisation of the model, such as Q4_K_M.")
        kind, shape = GGMLQuantizationType(number), tuple(reversed(sizes.tolist()))
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged(f"{tensor} is {shape}, which no blocks of {kind.name} make up")
        if offset % int(self.alignment):
            raise self._damaged(f"{tensor} is not aligned")
        info = TensorInfo(path=self._path, name=field.name, type=kind, shape=shape, start=data_start + offset)
        self._check_end(info.start + info.nbytes, tensor)
        return info
