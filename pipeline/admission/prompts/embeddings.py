"""Finds where a request's `input_embeddings` go in its prompt."""

import reprlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ....models.step.row import Span
from ....stages.requests.input_embedding import InputEmbedding, refusal
from ...text.tokenizer import Tokenizer
from .replacement import PromptReplacement


def place_embeddings(
    embeddings: Sequence[InputEmbedding], token_ids: tuple[int, ...], tokenizer: Tokenizer | None, width: int
) -> Iterator[PromptReplacement]:
    by_placeholder: dict[str, list[int]] = defaultdict(list)
    for index, embedding in enumerate(embeddings):
        rows, given = embedding.vectors.shape
        if given != width:
            raise refusal(f"{_name(index)} has vectors of width {given:,}; this model's are {width:,} wide")
        if embedding.position is not None:
            covered = token_ids[embedding.position : embedding.position + rows]
            yield _replacement(index, embedding, embedding.position, rows, covered)
        elif embedding.placeholder is not None:
            by_placeholder[embedding.placeholder].append(index)

    if not by_placeholder:
        return
    occurrences = defaultdict(list)
    for position, token in enumerate(token_ids):
        occurrences[token].append(position)
    for placeholder, indices in by_placeholder.items():
        subject = f"{_name(indices[0])} has placeholder {reprlib.repr(placeholder)}"
        token = _token(placeholder, tokenizer, subject)
        if len(occurrences[token]) != len(indices):
            counts = f"{len(occurrences[token]):,} in the prompt and {len(indices):,} among the spans"
            raise refusal(f"{subject}, of which there are {counts}. Give one span for each occurrence.")
        for index, position in zip(indices, occurrences[token], strict=True):
            repeated = (token,) * len(embeddings[index].vectors)
            yield _replacement(index, embeddings[index], position, 1, repeated)


def _name(index: int) -> str:
    return f"input_embeddings[{index}]"


def _replacement(
    index: int, embedding: InputEmbedding, position: int, replaces: int, token_ids: tuple[int, ...]
) -> PromptReplacement:
    return PromptReplacement(
        name=_name(index),
        field="input_embeddings",
        position=position,
        replaces=replaces,
        token_ids=token_ids,
        spans=(Span(0, embedding.vectors),),
    )


def _token(placeholder: str, tokenizer: Tokenizer | None, subject: str) -> int:
    if not tokenizer:
        raise refusal(f"{subject}, but this checkpoint has no tokenizer. Give a position.")
    try:
        token: int | None = tokenizer.backend.token_to_id(placeholder)
    except UnicodeEncodeError:
        token = None
    if token is None:
        raise refusal(f"{subject}, which is not a token of this model. Use one of its special tokens.")
    return token
