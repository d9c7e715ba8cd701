"""An architecture's parameters: declared and allocated first, then filled from named tensors."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .checkpoint import bare_name
from .errors import LoadError
from .kernels.interface import Kernels
from .layers import Activation, Matrix, Norm

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Masks and frequencies that older checkpoints hold. They follow from the configuration.
_DERIVED = (".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq")


@dataclass(frozen=True, slots=True)
class _Parameter:
    shapes: Mapping[str, tuple[int, ...]]  # Of the tensors that it is joined from.
    fill: Callable[[Tensor], object]


class Weights:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._parameters: list[_Parameter] = []
        self._sources: dict[int, str] = {}  # A matrix's first tensor, by the matrix's id.
        self._ties: dict[str, str] = {}

    def matrix(
        self, parts: Mapping[str, int], depth: int, *, bias: bool = False, gate: Activation | None = None
    ) -> Matrix:
        """One matrix from one or more layers of the same input; `parts` gives each layer's width.

        With a `gate` there are two parts: the first is activated, and multiplied by the second.
        """
        matrix = replace(self._new_matrix(parts, depth, bias), activation=gate, gated=gate is not None)
        shapes = {f"{name}.weight": (columns, depth) for name, columns in parts.items()}
        self._parameters.append(_Parameter(shapes, partial(self._kernels.fill, matrix)))
        self._sources[id(matrix)] = next(iter(shapes))
        return matrix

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
        matrix = replace(self._new_matrix({name: columns}, depth, bias=True), activation=activation)
        shapes = {f"{name}.weight": (depth, columns)}
        self._parameters.append(_Parameter(shapes, lambda weight: self._kernels.fill(matrix, weight.T)))
        return matrix

    def norm(self, name: str, width: int, epsilon: float, *, bias: bool = False) -> Norm:
        return Norm(
            weight=self._vector({f"{name}.weight": width}),
            bias=self._vector({f"{name}.bias": width}) if bias else None,
            epsilon=epsilon,
        )

    def load(self, tensors: Mapping[str, Tensor], progress: Callable[[float], None]) -> None:
        """Checks every name and shape, then fills the parameters in place."""
        if unused := self.check(tensors):
            message = f"the configuration leaves {len(unused)} saved tensors unused, such as {unused[0]!r}"
            warnings.warn(message, RuntimeWarning, 1)
        self.fill(tensors, progress)

    def fill(self, tensors: Mapping[str, Tensor], progress: Callable[[float], None]) -> None:
        """Takes tensors that have passed `check`."""
        names = {bare_name(name): name for name in tensors}
        for done, parameter in enumerate(self._parameters, 1):
            parts = [tensors[names[name]] for name in parameter.shapes]
            parameter.fill(torch.cat(parts) if len(parts) > 1 else parts[0])
            progress(done / len(self._parameters))

    def check(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """Raises unless the tensors fill every parameter. Gives the names of those that are left over."""
        names = {bare_name(name): name for name in tensors}
        shapes = {name: shape for parameter in self._parameters for name, shape in parameter.shapes.items()}
        for name, shape in shapes.items():
            if name not in names:
                raise LoadError(f"the checkpoint has no tensor {name!r}, which its configuration needs")
            tensor = tensors[names[name]]
            if (found := tuple(tensor.shape)) != shape:
                raise LoadError(f"tensor {names[name]!r} is {found}; the configuration makes it {shape}")
            if tensor.dtype not in _DTYPES:
                raise LoadError(f"tensor {names[name]!r} is {tensor.dtype}. Use an unquantised checkpoint.")
        for name, source in self._ties.items():
            if name in names and not torch.equal(tensors[names[name]], tensors[names[source]]):
                raise LoadError(
                    f"tensor {names[name]!r} differs from {names[source]!r}, to which the configuration "
                    "ties it. Set tie_word_embeddings to false in config.json."
                )
        spare = names.keys() - shapes.keys() - self._ties.keys()
        return sorted(names[name] for name in spare if not name.endswith(_DERIVED))

    def _new_matrix(self, parts: Mapping[str, int], depth: int, bias: bool) -> Matrix:
        columns = sum(parts.values())
        return Matrix(
            data=self._kernels.new_matrix(columns, depth),
            bias=self._vector({f"{name}.bias": width for name, width in parts.items()}) if bias else None,
            columns=columns,
            depth=depth,
        )

    def _vector(self, parts: Mapping[str, int]) -> Tensor:
        vector = torch.empty(sum(parts.values()), dtype=torch.float32, device=self._kernels.device)
        self._parameters.append(_Parameter({name: (width,) for name, width in parts.items()}, vector.copy_))
        return vector
