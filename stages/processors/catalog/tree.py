"""A catalog's token sequences as a prefix tree in flat arrays.

Nodes are numbered level by level from the root, 0, so a node's children are consecutive and ascend by token.
Every item is a leaf: one that is the start of another gets the end token as a last step.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Int32Array = NDArray[np.int32]


class AmbiguousItem(ValueError):
    """This row's item is the start of another, and no token can tell the two apart."""

    def __init__(self, row: int) -> None:
        self.row = row


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Tree:
    """The arrays are memory views, whose single elements are several times as fast to read as numpy's."""

    tokens: memoryview  # [nodes]: the token that leads to each node.
    closing: memoryview  # [nodes]: whether that token is the added end token.
    first_child: memoryview  # [nodes + 1]
    sizes: memoryview  # [nodes]: how many leaves are at or below each node.
    first_row: memoryview  # [nodes + 1]: where each node's rows start in `rows`. Only a leaf has any.
    rows: memoryview  # [rows]: the catalog's row numbers, ordered by leaf.
    leaves: memoryview  # [rows]: the leaf of each row. Rows with equal tokens share one.
    shortest: int
    longest: int

    def child(self, node: int, token: int) -> int | None:
        end = self.first_child[node + 1]
        child = bisect_left(self.tokens, token, self.first_child[node], end)
        return child if child < end and self.tokens[child] == token else None

    def is_leaf(self, node: int) -> bool:
        return self.first_child[node] == self.first_child[node + 1]

    def parents(self, nodes: Int32Array) -> Int32Array:
        # With nodes of a wider type, numpy would first convert the whole tree.
        return np.searchsorted(self.first_child, nodes, "right").astype(np.int32) - 1

    def rows_at(self, leaf: int) -> Sequence[int]:
        return self.rows[self.first_row[leaf] : self.first_row[leaf + 1]]


def build_tree(tokens: NDArray[np.integer[Any]], offsets: Int32Array, end_token: int | None) -> Tree:
    """Builds the tree with one sort for each level. Row i's item is `tokens[offsets[i] : offsets[i + 1]]`."""
    lengths = np.diff(offsets)
    parts: dict[str, list[NDArray[Any]]] = defaultdict(list)
    parts["tokens"].append(np.zeros(1, np.int32))
    parts["closing"].append(np.zeros(1, np.bool_))
    parts["children"].append(np.ones(1, np.int32))  # So that the running sum starts after the root.
    parts["row_counts"].append(np.zeros(2, np.int32))
    leaves = np.empty_like(lengths)
    rows = np.arange(len(lengths), dtype=np.int32)  # The rows that have not reached their leaf.
    nodes = np.zeros_like(rows)  # Each such row's node, counted within the last level. They ascend.
    levels = [0, 1]  # The first node of each level.
    while len(rows):
        depth = len(levels) - 2
        next_tokens = tokens.take(offsets[rows] + depth, mode="clip").astype(np.int32)
        closing = lengths[rows] == depth
        if closing.any():
            if end_token is None:
                raise AmbiguousItem(int(rows[closing][0]))
            next_tokens[closing] = end_token
        order = _order(nodes, next_tokens)
        rows, next_tokens, closing = rows[order], next_tokens[order], closing[order]
        del order
        starts_node = np.append(True, (nodes[1:] != nodes[:-1]) | (next_tokens[1:] != next_tokens[:-1]))
        clashes = np.flatnonzero((closing[1:] != closing[:-1]) & ~starts_node[1:])
        if len(clashes):  # An added end token and an item's real token would share a node.
            raise AmbiguousItem(int(rows[clashes[0] if closing[clashes[0]] else clashes[0] + 1]))
        parent_count = levels[-1] - levels[-2]
        parts["children"].append(np.bincount(nodes[starts_node], minlength=parent_count).astype(np.int32))
        parts["tokens"].append(next_tokens[starts_node])
        parts["closing"].append(closing[starts_node])
        del next_tokens
        nodes = np.cumsum(starts_node, dtype=np.int32) - 1
        node_count = int(nodes[-1]) + 1
        has_children = np.zeros(node_count, np.bool_)
        has_children[nodes[lengths[rows] > depth + 1]] = True
        continuing = has_children[nodes]
        leaves[rows[~continuing]] = nodes[~continuing] + levels[-1]
        parts["row_counts"].append(np.bincount(nodes[~continuing], minlength=node_count).astype(np.int32))
        parts["rows"].append(rows[~continuing])
        levels.append(levels[-1] + node_count)
        rows, nodes = rows[continuing], nodes[continuing]
    parts["children"].append(np.zeros(levels[-1] - levels[-2], np.int32))
    first_child = np.cumsum(np.concatenate(parts.pop("children")), dtype=np.int32)
    return Tree(
        first_child=first_child.data,
        first_row=np.cumsum(np.concatenate(parts.pop("row_counts")), dtype=np.int32).data,
        tokens=np.concatenate(parts.pop("tokens")).data,
        closing=np.concatenate(parts.pop("closing")).data,
        rows=np.concatenate(parts.pop("rows")).data,
        sizes=_sizes(first_child, levels).data,
        leaves=leaves.data,
        shortest=int(lengths.min()),
        longest=int(lengths.max()),
    )


def _order(nodes: Int32Array, tokens: Int32Array) -> NDArray[np.intp]:
    keys = nodes.astype(np.int64)
    keys <<= 32
    keys |= tokens
    return keys.argsort(kind="stable")


def _sizes(first_child: Int32Array, levels: list[int]) -> Int32Array:
    sizes = np.ones(levels[-1], np.int32)
    for level in reversed(range(len(levels) - 2)):
        start, middle, end = levels[level : level + 3]
        before = np.zeros(end - middle + 1, np.int32)  # The leaves below the next level's earlier nodes.
        np.cumsum(sizes[middle:end], out=before[1:])
        np.maximum(np.diff(before[first_child[start : middle + 1] - middle]), 1, out=sizes[start:middle])
    return sizes
