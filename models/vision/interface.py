"""What the engine knows of an image encoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, slots=True)
class ImageLayout:
    """How an image stands in a prompt."""

    text: str  # Takes the place of the image's token. That token recurs in it, once for each vector.
    tiles: int


class ImageEncoder(Protocol):
    token_id: int  # What the chat template writes for an image.
    tile_tokens: int

    # Short pieces of work for the compute stream, each of which takes what the last one gave.
    # They lead from one of `tiles` to its features, a float32 tensor [tile_tokens, hidden] on the host.
    pieces: Sequence[Callable[[Any], Any]]

    def layout(self, image: "Image", tiled: bool) -> ImageLayout:
        """Quick: it looks only at the size."""

    def tiles(self, image: "Image", tiled: bool) -> NDArray[np.float32]:
        """An RGB image as the encoder takes it, [tiles, channels, height, width]."""
