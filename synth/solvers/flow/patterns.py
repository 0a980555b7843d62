"""Patterns: how slow a route each step may use.

A step lasts at least its slowest route's latency, so each step gets a latency class and admits only the pairs
within it. For machines on a network, (1, 0) crosses the network and then spreads inside each machine.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, takewhile, zip_longest
from typing import NamedTuple

import numpy as np

from synth.arrays import Bools, Floats, Ints
from synth.solvers.flow.pricing import pricer
from synth.solvers.flow.problem import Problem
from synth.solvers.quotient import Quotient

Pattern = tuple[int, ...]

MOST_STEPS = 80
_MOST_CLASSES = 4


class Edit(NamedTuple):
    pattern: Pattern
    new_step: Ints  # where each step of the old pattern went; a deleted one lies beyond the last


class Classes:
    """A few latencies, ascending, that stand for all routes: the highest of each group of similar ones."""

    def __init__(self, quotient: Quotient) -> None:
        latencies = np.unique(quotient.latency)
        lengths = latencies + quotient.topology.step_overhead
        gaps = np.append(1 - lengths[:-1] / lengths[1:], 1)
        widest = np.sort(np.argsort(-gaps, kind="stable")[:_MOST_CLASSES])
        self.latency: Floats = latencies[widest[gaps[widest] > 0.08]]
        self.quotient = quotient

    def __len__(self) -> int:
        return len(self.latency)

    def allowed(self, pattern: Pattern) -> Bools:
        return self.quotient.latency <= self.latency[list(pattern), None]

    def seconds(self, pattern: Pattern) -> float:
        """What the steps cost before any byte is sent."""
        return float((self.latency[list(pattern)] + self.quotient.topology.step_overhead).sum())

    def pattern_of(self, used: Bools) -> Pattern:
        return tuple(np.searchsorted(self.latency, (used * self.quotient.latency).max(axis=1)).tolist())


def lean_patterns(problem: Problem, classes: Classes) -> list[Pattern]:
    """Short patterns that deliver the collective, and would not with a step less or in a lower class."""

    def feasible(pattern: Pattern) -> bool:
        return bool(problem.effort.seconds_left) and pricer(problem, classes.allowed(pattern)).feasible

    top = len(classes) - 1
    fewest = next((steps for steps in range(1, MOST_STEPS) if feasible((top,) * steps)), 0)
    found: list[Pattern] = []
    for steps in range(fewest, fewest + (4 if top else 1)) if fewest else []:
        outside_in = sorted(range(steps), key=lambda step: -abs(2 * step - steps + 0.9))
        for order in (outside_in, range(steps), range(steps - 1, -1, -1)):
            pattern = (top,) * steps
            for step in takewhile(lambda _: not problem.effort.exhausted, order):
                lowered = (_swapped(pattern, step, lower).pattern for lower in range(top))
                pattern = next(filter(feasible, lowered), pattern)
            if not any(_contains(pattern, shorter) for shorter in found):
                found.append(pattern)
            if problem.effort.exhausted:
                return found
    return found


def stretched(pattern: Pattern, more: int) -> Edit:
    """With more of the slowest steps, in their middle."""
    return _inserted(pattern, _middle(pattern), (max(pattern),) * min(more, MOST_STEPS - len(pattern)))


def nearby(pattern: Pattern, classes: int, *, may_grow: bool, two_halves: bool) -> Iterator[Edit]:
    """Patterns with a step more, a step less or a step in another class, in turns."""
    steps = len(pattern)
    changes = [at for at in range(1, steps) if pattern[at] != pattern[at - 1]]
    edges = sorted({0, steps - 1, _middle(pattern), *changes, *(at - 1 for at in changes)})
    longer = [stretched(pattern, 1)]
    if two_halves:
        longer += [Edit((pattern[0], *pattern, pattern[-1]), np.arange(steps) + 1), stretched(pattern, 2)]
    longer += [_inserted(pattern, at, (pattern[at],)) for at in reversed(edges)]
    longer += [_inserted(pattern, at, (new,)) for new in range(classes) for at in (steps, 0, *changes)]
    shorter = [_deleted(pattern, at) for at in edges if steps > 1]
    swapped = [_swapped(pattern, at, new) for new in range(classes) for at in edges]
    grown = longer if may_grow and steps < MOST_STEPS else []
    return filter(None, chain.from_iterable(zip_longest(grown, shorter, swapped)))


def _middle(pattern: Pattern) -> int:
    slowest = np.flatnonzero(np.array(pattern) == max(pattern))
    return int(slowest[len(slowest) // 2])


def _inserted(pattern: Pattern, at: int, new: Pattern) -> Edit:
    step = np.arange(len(pattern))
    return Edit((*pattern[:at], *new, *pattern[at:]), step + len(new) * (step >= at))


def _deleted(pattern: Pattern, at: int) -> Edit:
    step = np.arange(len(pattern))
    return Edit((*pattern[:at], *pattern[at + 1 :]), np.where(step == at, len(pattern), step - (step > at)))


def _swapped(pattern: Pattern, at: int, new: int) -> Edit:
    return Edit((*pattern[:at], new, *pattern[at + 1 :]), np.arange(len(pattern)))


def _contains(pattern: Pattern, shorter: Pattern) -> bool:
    steps = iter(pattern)
    return all(any(have >= need for have in steps) for need in shorter)
