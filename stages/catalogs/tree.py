"""A catalog's token sequences as a prefix tree in flat arrays.

Nodes are numbered level by level from the root, 0, so a node's children are consecutive and ascend by token.
Every item is a leaf: one that is the start of another gets the end token as a last step.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int32]


class Ambiguous(ValueError):
    """This row's item is the start of another, and no token can tell the two apart."""

    def __init__(self, row: int) -> None:
        self.row = row


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Tree:
    tokens: Numbers  # [nodes]: the token that leads to each.
    first_child: Numbers  # [nodes + 1]
    sizes: Numbers  # [nodes]: the leaves at or below each.
    closing: NDArray[np.bool_]  # [nodes]: whether its token is the added end token.
    leaves: Numbers  # [rows], ascending. Rows with equal tokens share a leaf.
    rows: Numbers  # [rows]: the catalog's row for each entry of `leaves`.
    shortest: int
    longest: int

    # Single elements are read through `.data`, which is several times as fast as numpy's indexing.

    def child(self, node: int, token: int) -> int | None:
        tokens, first_child = self.tokens.data, self.first_child.data
        child = bisect_left(tokens, token, first_child[node], end := first_child[node + 1])
        return child if child < end and tokens[child] == token else None

    def is_leaf(self, node: int) -> bool:
        first_child = self.first_child.data
        return first_child[node] == first_child[node + 1]

    def trail(self, node: int) -> tuple[int, ...]:
        """The nodes from the root to this one."""
        trail = [node]
        while node:
            trail.append(node := bisect_right(self.first_child.data, node) - 1)
        return tuple(reversed(trail))

    def rows_at(self, leaf: int) -> Iterator[int]:
        leaves, rows = self.leaves.data, self.rows.data
        place = bisect_left(leaves, leaf)
        while place < len(leaves) and leaves[place] == leaf:
            yield rows[place]
            place += 1


def build_tree(tokens: NDArray[np.integer[Any]], offsets: Numbers, end_token: int | None) -> Tree:
    """Row i's item is `tokens[offsets[i] : offsets[i + 1]]`. Takes one sort for each level."""
    lengths = np.diff(offsets)
    parts: dict[str, list[NDArray[Any]]] = defaultdict(list)
    parts["tokens"].append(np.zeros(1, np.int32))
    parts["closing"].append(np.zeros(1, np.bool_))
    parts["children"].append(np.ones(1, np.int32))  # So that the running sum starts after the root.
    rows = np.arange(len(lengths), dtype=np.int32)  # Those that have not reached their leaf,
    nodes = np.zeros_like(rows)  # and where they are within the last level, ascending.
    levels = [0, 1]  # The first node of each.
    while len(rows):
        depth = len(levels) - 2
        steps = tokens.take(offsets[rows] + depth, mode="clip").astype(np.int32)
        closing = lengths[rows] == depth
        if closing.any():
            if end_token is None:
                raise Ambiguous(int(rows[closing][0]))
            steps[closing] = end_token
        order = _order(nodes, steps)
        rows, steps, closing = rows[order], steps[order], closing[order]
        del order
        new = np.append(True, (nodes[1:] != nodes[:-1]) | (steps[1:] != steps[:-1]))
        for place in np.flatnonzero((closing[1:] != closing[:-1]) & ~new[1:])[:1]:
            raise Ambiguous(int(rows[place if closing[place] else place + 1]))
        parts["children"].append(np.bincount(nodes[new], minlength=levels[-1] - levels[-2]).astype(np.int32))
        parts["tokens"].append(steps[new])
        parts["closing"].append(closing[new])
        del steps
        nodes = np.cumsum(new, dtype=np.int32) - 1
        inner = np.zeros(nodes[-1] + 1, np.bool_)
        inner[nodes[lengths[rows] > depth + 1]] = True
        going_on = inner[nodes]
        parts["leaves"].append(nodes[~going_on] + levels[-1])
        parts["rows"].append(rows[~going_on])
        levels.append(levels[-1] + len(inner))
        rows, nodes = rows[going_on], nodes[going_on]
    parts["children"].append(np.zeros(levels[-1] - levels[-2], np.int32))
    first_child = np.cumsum(np.concatenate(parts.pop("children")), dtype=np.int32)
    return Tree(
        first_child=first_child,
        sizes=_sizes(first_child, levels),
        **{name: np.concatenate(parts.pop(name)) for name in list(parts)},
        shortest=int(lengths.min()),
        longest=int(lengths.max()),
    )


def _order(nodes: Numbers, tokens: Numbers) -> NDArray[np.intp]:
    keys = nodes.astype(np.int64)
    keys <<= 32
    keys |= tokens
    return keys.argsort(kind="stable")


def _sizes(first_child: Numbers, levels: list[int]) -> Numbers:
    sizes = np.ones(levels[-1], np.int32)
    for level in reversed(range(len(levels) - 2)):
        start, middle, end = levels[level : level + 3]
        before = np.zeros(end - middle + 1, np.int32)  # The leaves below the next level's earlier nodes.
        np.cumsum(sizes[middle:end], out=before[1:])
        np.maximum(np.diff(before[first_child[start : middle + 1] - middle]), 1, out=sizes[start:middle])
    return sizes
