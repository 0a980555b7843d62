"""A set of ranks for each block, stored sparsely."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import TYPE_CHECKING

import numpy as np

from synth.arrays import Bools, Ints, places

if TYPE_CHECKING:
    from scipy import sparse


@dataclass(frozen=True, eq=False)
class RankSets:
    """`keys` ascend, and have `block * ranks + rank` for every member. No set is empty."""

    ranks: int
    keys: Ints
    count: Ints

    @classmethod
    def of(cls, lists: Sequence[Sequence[int]], ranks: int) -> RankSets:
        count = np.array([len(members) for members in lists], np.int64)
        rank = np.fromiter(chain.from_iterable(lists), np.int64)
        return cls(ranks, np.sort(np.arange(len(count)).repeat(count) * ranks + rank), count)

    @cached_property
    def _starts(self) -> Ints:
        return np.append(0, np.cumsum(self.count))

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """Shape (blocks, ranks), with a 1 for every member."""
        from scipy import sparse

        entries = np.ones(len(self.keys), np.int64), self.keys % self.ranks, self._starts
        return sparse.csr_array(entries, (len(self.count), self.ranks))

    def lists(self) -> list[list[int]]:
        rank, starts = (self.keys % self.ranks).tolist(), self._starts.tolist()
        return [rank[start:end] for start, end in pairwise(starts)]

    def member(self, block: Ints, position: Ints | int) -> Ints:
        """Counted from each set's lowest rank, and round again beyond its last."""
        return np.asarray(self.keys[self._starts[block] + position % self.count[block]] % self.ranks)

    def members(self, block: Ints) -> tuple[Ints, Ints]:
        """All members of these blocks' sets: the position of each one's block in `block`, and its rank."""
        row = np.arange(len(block)).repeat(self.count[block])
        return row, self.member(block[row], places(row))

    def has(self, block: Ints, rank: Ints | int) -> Bools:
        key = np.asarray(block, np.int64) * self.ranks + rank
        return np.asarray(self.keys.take(np.searchsorted(self.keys, key), mode="clip") == key)

    def is_preserved_by(self, blocks: Ints, ranks: Ints) -> bool:
        """Whether renumbering the blocks and the ranks by these permutations changes nothing."""
        block, rank = np.divmod(self.keys, self.ranks)
        return np.array_equal(np.sort(blocks[block] * self.ranks + ranks[rank]), self.keys)
