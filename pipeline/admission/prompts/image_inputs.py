"""A request's images, and their places in its prompt."""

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

    name: str  # What an error calls it.
    digest: bytes  # Of everything that decides its features.
    token_id: int  # Stands for it in the prompt,
    text: str  # and gives way to this, where it recurs for each vector.
    tiles: Callable[
        [], NDArray[np.float32]
    ]  # Made when needed: they can be thousands of times the file's size.
    features: NDArray[np.float32]  # [tiles, tokens, hidden]. Unwritten until `ImageFeatures.encode`.


def place_pictures(
    pictures: Sequence[ImageInput], token_ids: Sequence[int], tokenizer: Tokenizer
) -> Iterator[PromptReplacement]:
    """The spans are views of the pictures' features, so a prompt can be checked before they are known."""
    token = pictures[0].token_id
    positions = _positions(token, token_ids)
    if len(positions) != len(pictures):
        marker = tokenizer.backend.id_to_token(token)
        counts = f"the messages have {len(pictures):,} images and {len(positions):,} places for one"
        raise InvalidRequest(
            f"{counts}. The template writes {marker} for each; keep it out of the text.", "prompt"
        )
    for picture, position in zip(pictures, positions, strict=True):
        own = tokenizer.backend.encode(picture.text, add_special_tokens=False).ids
        starts = _positions(token, own)[:: picture.features.shape[1]]
        yield PromptReplacement(
            name=picture.name,
            field="prompt",
            position=position,
            token_ids=tuple(own),
            spans=tuple(Span(start, tile) for start, tile in zip(starts, picture.features, strict=True)),
        )


def _positions(token: int, token_ids: Sequence[int]) -> list[int]:
    return [position for position, each in enumerate(token_ids) if each == token]
