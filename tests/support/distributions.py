"""The exact distribution that sampling options describe, and a test of frequencies against it."""

import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

FILTERS = [
    {},
    {"temperature": 0.6},
    {"top_k": 10},
    {"top_p": 0.8},
    {"min_p": 0.05},
    {"temperature": 1.4, "top_k": 40, "top_p": 0.9, "min_p": 0.1},
]


def exact_distribution(logits, *, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """By transformers' own filters, in the order in which its `generate` applies them."""
    scores = logits.double()[None] / temperature
    for warper in (TopKLogitsWarper(top_k or len(logits)), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    return scores[0].softmax(0)


def chi_square_tail(tokens, chances):
    """How often true draws from `chances` fit it this badly or worse. 0 if a token is impossible."""
    counts = torch.tensor(list(tokens)).bincount(minlength=len(chances)).double()
    if counts[chances == 0].any():
        return 0.0
    cells = torch.stack([counts, chances * counts.sum()])  # [seen and expected, tokens]
    rare = cells[1] < 5  # The statistic holds only for fuller cells, so these are pooled.
    cells = torch.cat([cells[:, ~rare], cells[:, rare].sum(1, keepdim=True)], 1)
    seen, expected = cells[:, cells[1] > 0]
    statistic = ((seen - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(torch.tensor((len(seen) - 1) / 2), statistic / 2))
