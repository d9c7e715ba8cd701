"""An architecture's parameters: declared and allocated first, then filled from named tensors."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from ..errors import LoadError
from ..kernels.interface import Kernels
from ..layers import Activation, Matrix, Norm
from ..quantization.int8 import store
from .checkpoint import bare_name

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Masks and frequencies that older checkpoints hold. They follow from the configuration.
_DERIVED = (".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq")
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True, slots=True)
class _Parameter:
    shapes: Mapping[str, tuple[int, ...]]  # Of the tensors that it is joined from.
    fill: Callable[[Tensor], object]


class _Sources(Mapping[str, Tensor]):
    """Tensors by their bare names. Experts that transformers has fused appear one by one, as published."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._places: dict[str, tuple[str, tuple[int | slice, ...]]] = {}
        for given in tensors:
            name = bare_name(given)
            stem, _, last = name.rpartition(".")
            if not (stem.endswith(".experts") and last in _FUSED and tensors[given].ndim == 3):
                self._places[name] = given, ()
                continue
            experts, columns, _ = tensors[given].shape
            edges = [columns * part // len(_FUSED[last]) for part in range(len(_FUSED[last]) + 1)]
            for expert, (part, layer) in product(range(experts), enumerate(_FUSED[last])):
                self._places[f"{stem}.{expert}.{layer}.weight"] = (
                    given,
                    (expert, slice(*edges[part : part + 2])),
                )

    def given_name(self, name: str) -> str:
        return self._places[name][0]

    def __getitem__(self, name: str) -> Tensor:
        given, part = self._places[name]
        return self._tensors[given][part]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class Weights:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._parameters: list[_Parameter] = []
        self._sources: dict[int, str] = {}  # A matrix's first tensor, by the matrix's id.
        self._ties: dict[str, str] = {}
        self._allowed: tuple[str, ...] = ()

    def matrix(
        self,
        parts: Mapping[str, int],
        depth: int,
        *,
        bias: bool = False,
        gate: Activation | None = None,
        keep: Tensor | None = None,
    ) -> Matrix:
        """One matrix from one or more layers of the same input; `parts` gives each layer's width.

        With a `gate` there are two parts: the first is activated, and multiplied by the second. `keep`
        lists the columns to take, if not all.
        """
        columns = sum(parts.values()) if keep is None else len(keep)
        biases = {f"{name}.bias": width for name, width in parts.items()}
        matrix = Matrix(
            data=self._kernels.new_matrix(columns, depth),
            scales=self._scales(1, columns)[0],
            bias=self._vector(biases, keep=keep) if bias else None,
            columns=columns,
            depth=depth,
            activation=gate,
            gated=gate is not None,
        )
        return self._declared(matrix, parts, keep)

    def table(self, name: str, rows: int, width: int) -> Matrix:
        """Embeddings, which may also serve as a matrix."""
        return self._declared(replace(self._plain(rows, width), table=True), {name: rows})

    def matrices(
        self, experts: Sequence[Mapping[str, int]], depth: int, *, gate: Activation | None = None
    ) -> tuple[Matrix, ...]:
        """The same matrix of each expert, from its parts."""
        columns = sum(experts[0].values())
        rooms = self._kernels.new_matrices(len(experts), columns, depth)
        first = Matrix(
            data=rooms[0], bias=None, columns=columns, depth=depth, activation=gate, gated=bool(gate)
        )
        return tuple(
            self._declared(replace(first, data=data, scales=scales), parts)
            for data, scales, parts in zip(rooms, self._scales(len(experts), columns), experts, strict=True)
        )

    @property
    def size(self) -> int:
        """How many numbers the parameters have."""
        return sum(math.prod(shape) for parameter in self._parameters for shape in parameter.shapes.values())

    def tied(self, name: str, matrix: Matrix) -> Matrix:
        """A layer that shares `matrix`. A checkpoint leaves it out, or holds a copy."""
        self._ties[f"{name}.weight"] = self._sources[id(matrix)]
        return matrix

    def transposed_matrix(
        self, name: str, columns: int, depth: int, activation: Activation | None = None
    ) -> Matrix:
        """A matrix with a bias that is saved as [depth, columns]."""
        matrix = replace(
            self._plain(columns, depth), bias=self.tensor(f"{name}.bias", columns), activation=activation
        )
        shapes = {f"{name}.weight": (depth, columns)}
        self._parameters.append(_Parameter(shapes, lambda weight: store(self._kernels, matrix, weight.T)))
        return matrix

    def halves(self, name: str, columns: int, depth: int) -> tuple[Matrix, Matrix]:
        """A layer over two joined inputs of `depth` each, as a matrix for each input."""
        matrices = self._plain(columns, depth), self._plain(columns, depth)

        def fill(weight: Tensor) -> None:
            for matrix, half in zip(matrices, weight.chunk(2, 1), strict=True):
                store(self._kernels, matrix, half)

        self._parameters.append(_Parameter({f"{name}.weight": (columns, 2 * depth)}, fill))
        return matrices

    def norm(self, name: str, width: int, epsilon: float, *, bias: bool = False, offset: float = 0) -> Norm:
        """`offset` is added to the saved weight."""
        weight = self._floats(width)
        self._parameters.append(
            _Parameter({f"{name}.weight": (width,)}, lambda w: weight.copy_(w).add_(offset))
        )
        return Norm(weight=weight, bias=self.tensor(f"{name}.bias", width) if bias else None, epsilon=epsilon)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A tensor as it is saved, in float32."""
        tensor = self._floats(*shape)
        self._parameters.append(_Parameter({name: shape}, tensor.copy_))
        return tensor

    def filter(self, name: str, channels: int, taps: int) -> Tensor:
        """A depthwise convolution's weight, as [taps, channels] in float32."""
        tensor = self._floats(taps, channels)
        self._parameters.append(_Parameter({f"{name}.weight": (channels, 1, taps)}, tensor.T[:, None].copy_))
        return tensor

    def allow(self, prefix: str) -> None:
        """Tensors whose names start so belong to a part that need not be declared, and are not left over."""
        self._allowed += (prefix,)

    def load(self, tensors: Mapping[str, Tensor], progress: Callable[[float], None]) -> None:
        """Checks every name and shape, then fills the parameters in place."""
        if unused := self.check(tensors):
            message = f"the configuration leaves {len(unused)} saved tensors unused, such as {unused[0]!r}"
            warnings.warn(message, RuntimeWarning, 1)
        self.fill(tensors, progress)

    def fill(self, tensors: Mapping[str, Tensor], progress: Callable[[float], None]) -> None:
        """Takes tensors that have passed `check`."""
        sources = _Sources(tensors)
        for done, parameter in enumerate(self._parameters, 1):
            parts = [sources[name] for name in parameter.shapes]
            parameter.fill(torch.cat(parts) if len(parts) > 1 else parts[0])
            progress(done / len(self._parameters))

    def check(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """Raises unless the tensors fill every parameter. Gives the names of those that are left over."""
        sources = _Sources(tensors)
        given = sources.given_name
        shapes = {name: shape for parameter in self._parameters for name, shape in parameter.shapes.items()}
        for name, shape in shapes.items():
            if (tensor := sources.get(name)) is None:
                raise LoadError(f"the checkpoint has no tensor {name!r}, which its configuration needs")
            if (found := tuple(tensor.shape)) != shape:
                whose = "" if given(name).endswith(name) else f"{name!r} in "
                raise LoadError(
                    f"tensor {whose}{given(name)!r} is {found}; the configuration makes it {shape}"
                )
            if tensor.dtype not in _DTYPES:
                raise LoadError(f"tensor {given(name)!r} is {tensor.dtype}. Use an unquantised checkpoint.")
        for name, source in self._ties.items():
            if name in sources and not torch.equal(sources[name], sources[source]):
                raise LoadError(
                    f"tensor {given(name)!r} differs from {given(source)!r}, to which the configuration "
                    "ties it. Set tie_word_embeddings to false in config.json."
                )
        spare = sources.keys() - shapes.keys() - self._ties.keys()
        return sorted(
            {
                given(name)
                for name in spare
                if not name.endswith(_DERIVED) and not name.startswith(self._allowed)
            }
        )

    def _declared(self, matrix: Matrix, parts: Mapping[str, int], keep: Tensor | None = None) -> Matrix:
        shapes = {f"{name}.weight": (columns, matrix.depth) for name, columns in parts.items()}
        fill = partial(store, self._kernels)
        self._parameters.append(_Parameter(shapes, lambda weight: fill(matrix, _kept(weight, keep))))
        self._sources[id(matrix)] = next(iter(shapes))
        return matrix

    def _plain(self, columns: int, depth: int) -> Matrix:
        data, (scales,) = self._kernels.new_matrix(columns, depth), self._scales(1, columns)
        return Matrix(data=data, scales=scales, bias=None, columns=columns, depth=depth)

    def _scales(self, count: int, columns: int) -> Sequence[Tensor | None]:
        """For so many matrices, one after another in memory."""
        return (
            self._floats(count, columns).unbind() if self._kernels.storage == torch.int8 else [None] * count
        )

    def _vector(self, parts: Mapping[str, int], keep: Tensor | None) -> Tensor:
        vector = self._floats(sum(parts.values()) if keep is None else len(keep))
        shapes = {name: (width,) for name, width in parts.items()}
        self._parameters.append(_Parameter(shapes, lambda joined: vector.copy_(_kept(joined, keep))))
        return vector

    def _floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self._kernels.device)


def _kept(joined: Tensor, keep: Tensor | None) -> Tensor:
    return joined if keep is None else joined[keep]
