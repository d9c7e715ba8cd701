"""The records that go into and come out of the sampling kernel, as rows of 32-bit words."""

import numpy as np

from .limits import MAX_TOP_LOGPROBS

DRAW = np.dtype(
    [
        ("row", "i4"),  # Of the logits. Several draws may share one.
        ("token", "i4"),  # A token to score, or -1 to draw one.
        ("processed", "i4"),  # Whether to draw from the processed logits.
        ("report_processed", "i4"),  # Whether to report the drawn-from distribution, not the model's.
        ("top_logprobs", "i4"),
        ("top_k", "i4"),  # 0 is no limit.
        ("temperature", "f4"),  # 0 is greedy.
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("uniform", "f4"),  # In [0, 1): where the draw falls among the kept tokens, in order of id.
    ]
)

SAMPLE = np.dtype(
    [
        ("token", "i4"),  # Always in the vocabulary, since the next step may already embed it.
        ("logprob", "f4"),  # NaN if the row has no distribution: all -inf, or any NaN or +inf.
        ("top_tokens", "i4", MAX_TOP_LOGPROBS),
        ("top_logprobs", "f4", MAX_TOP_LOGPROBS),  # Descending; -inf where there are no more.
    ]
)

DRAW_WORDS = DRAW.itemsize // 4
SAMPLE_WORDS = SAMPLE.itemsize // 4

# A continuation of a beam. A slice's candidates lie among the step's samples, best first.
CANDIDATE = np.dtype(
    [
        ("row", "i4"),  # Within the slice.
        ("token", "i4"),
        ("logprob", "f4"),
        ("processed", "f4"),
        ("total", "f4"),  # The beam's, with this token. -inf where there are no more.
    ]
)
CANDIDATE_WORDS = CANDIDATE.itemsize // 4


def samples_for(words: int) -> int:
    """How many samples' room these words take. All that a step returns travels in one buffer."""
    return -(-words // SAMPLE_WORDS)


def candidate_samples(count: int) -> int:
    return samples_for(count * CANDIDATE_WORDS)
