"""A quantised checkpoint's tensors, under the names and in the shapes of an unquantised one."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from torch import Tensor

from ...quantization.saved import Saved
from .interface import SavedLayer, Scheme


class SchemeTensors(Mapping[str, Saved]):
    """Gives one `weight` in place of each quantised layer's parts, and other tensors as they are."""

    def __init__(
        self, tensors: Mapping[str, Tensor], scheme: Scheme, rename: Callable[[str], str | None]
    ) -> None:
        """Checks the layers, and leaves out those to which `rename` gives no name."""
        sources: dict[str, Callable[[], Saved]] = {}
        layers: dict[str, set[str]] = defaultdict(set)
        for name in filter(rename, tensors):
            layer, _, part = name.rpartition(".")
            layers[layer].add(part)
            if part not in scheme.parts:
                sources[name] = partial(tensors.__getitem__, name)
        for layer, parts in layers.items():
            if weight := scheme.weight(SavedLayer(layer, tensors, parts)):
                sources[f"{layer}.weight"] = weight.decoded if weight.obstacle else weight.repacked
        self._sources = {own: source for name, source in sources.items() if (own := rename(name))}

    def __getitem__(self, name: str) -> Saved:
        return self._sources[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)
