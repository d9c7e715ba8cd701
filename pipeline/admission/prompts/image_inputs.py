"""A request's images, and where they go in its prompt."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ....models.step.row import Span
from ....stages.requests.errors import InvalidRequest
from ...text.tokenizer import Tokenizer
from .replacement import PromptReplacement


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class ImageInput:
    """An image that has passed its checks."""

    name: str  # Errors call the image by this name.
    digest: bytes  # It hashes everything that decides the features.
    token_id: int  # This placeholder stands for the image in the prompt.
    text: str  # This replaces the placeholder, and repeats it for each feature vector.
    # The tiles are made when needed, since they can be thousands of times the file's size.
    tiles: Callable[[], NDArray[np.float32]]
    features: NDArray[np.float32]  # [tiles, tokens, hidden]. `ImageFeatures.encode` fills it.


def place_images(
    images: Sequence[ImageInput], token_ids: Sequence[int], tokenizer: Tokenizer
) -> Iterator[PromptReplacement]:
    """Yields spans that are views of the features, so a prompt can be checked before images are encoded."""
    token = images[0].token_id
    positions = _positions(token, token_ids)
    if len(positions) != len(images):
        marker = tokenizer.backend.id_to_token(token)
        counts = f"the messages have {len(images):,} images and {len(positions):,} places for one"
        remedy = f"The template writes {marker} for each; keep it out of the text."
        raise InvalidRequest(f"{counts}. {remedy}", "prompt")
    for image, position in zip(images, positions, strict=True):
        image_ids = tokenizer.backend.encode(image.text, add_special_tokens=False).ids
        starts = _positions(token, image_ids)[:: image.features.shape[1]]  # Each tile is one span.
        yield PromptReplacement(
            name=image.name,
            field="prompt",
            position=position,
            token_ids=tuple(image_ids),
            spans=tuple(Span(start, tile) for start, tile in zip(starts, image.features, strict=True)),
        )


def _positions(token: int, token_ids: Sequence[int]) -> list[int]:
    return [position for position, each in enumerate(token_ids) if each == token]
