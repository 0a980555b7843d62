"""The flat form as people write it, with ranges such as `gpu0..7` in place of lists of names."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from synth.documents import Also, KeyPath, PlacedError, as_list, placed
from synth.errors import InputError
from synth.topology.flat import (
    MOST_LINKS,
    MOST_RANKS,
    MOST_SWITCHES,
    CableForm,
    CommonForm,
    FlatLink,
    FlatTopology,
    Name,
    Uplink,
    checked_name,
)

MOST_NAMES = MOST_RANKS + MOST_SWITCHES
_RANGE = re.compile(r"([A-Za-z_-]*)([0-9]+)\.\.(?:\1)?([0-9]+)")


def count_names(pattern: str) -> int:
    return math.prod(abs(int(last) - int(first)) + 1 for _, first, last in _RANGE.findall(pattern))


def expand_names(pattern: str) -> list[str]:
    """The names that a pattern stands for. Both ends count, and the last range runs fastest.

    >>> expand_names("n09..10/gpu0..1")
    ['n09/gpu0', 'n09/gpu1', 'n10/gpu0', 'n10/gpu1']
    """
    if (count := count_names(pattern)) > MOST_NAMES:
        raise InputError(f"{pattern!r} stands for {count} names, more than the limit of {MOST_NAMES}")
    if not (found := _RANGE.search(pattern)):
        return [pattern]
    stem, first, last = found.groups()
    width = max((len(end) for end in (first, last) if end.startswith("0")), default=1)
    step = 1 if int(first) <= int(last) else -1
    numbers, rests = range(int(first), int(last) + step, step), expand_names(pattern[found.end() :])
    return [f"{pattern[: found.start()]}{stem}{n:0{width}}{rest}" for n in numbers for rest in rests]


def _range_as_list(value: Any) -> Any:
    """A lone name stays an error: `gpus: 8` does not mean one GPU called 8."""
    return [value] if isinstance(value, str) and _RANGE.search(value[:200]) else value


OneOrMore = Annotated[list[Name], Field(min_length=1), BeforeValidator(as_list), Also("string")]
_Names = Annotated[list[Name], BeforeValidator(_range_as_list), Also("string")]


class RangedLink(CableForm):
    """Links between one device and many, between the devices of two lists in turn, or between every pair."""

    tails: OneOrMore = Field(alias="from")
    heads: OneOrMore = Field(alias="to")
    one_way: bool = False
    every_pair: bool = False

    def pairs(self, tails: list[str], heads: list[str]) -> Iterator[tuple[str, str]]:
        if self.every_pair:
            seen: set[tuple[str, str]] = set()
            for tail, head in product(tails, heads):
                if tail != head and (self.one_way or (head, tail) not in seen):
                    seen.add((tail, head))
                    yield tail, head
        elif 1 in (len(tails), len(heads)):
            yield from product(tails, heads)
        elif len(tails) == len(heads) and tails != heads:
            yield from zip(tails, heads, strict=True)
        else:
            raise InputError(
                f"cannot pair these {len(tails)} devices with those {len(heads)}; name one device at one "
                "end, or as many other devices at both, or add every_pair: true"
            )


class RangedUplink(CableForm):
    """A NIC for each device of a range, or one NIC that the devices of a list share."""

    devices: OneOrMore = Field(alias="from")

    @model_validator(mode="wrap")
    @classmethod
    def _remember_list(cls, data: Any, validate: Any) -> Any:
        uplink = validate(data)
        uplink._shared = isinstance(data, dict) and isinstance(data.get("from"), list)
        return uplink

    _shared: bool = False


class RangedTopology(CommonForm):
    """The flat form: every device and link."""

    gpus: _Names
    switches: _Names = Field(default_factory=list)
    machines: dict[Name, _Names] = Field(default_factory=dict)
    links: list[RangedLink] = Field(default_factory=list)
    uplinks: list[RangedUplink] = Field(default_factory=list)
    groups: list[list[int]] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check(self) -> Self:
        _ = self.flat
        return self

    @cached_property
    def flat(self) -> FlatTopology:
        expansion = _Expansion()
        expanded: dict[str, Any] = {
            "gpus": expansion.names(("gpus",), self.gpus),
            "switches": expansion.names(("switches",), self.switches),
            "machines": {key: expansion.names(("machines", key), own) for key, own in self.machines.items()},
            "links": expansion.links(self.links),
            "uplinks": expansion.uplinks(self.uplinks),
        }
        flat = FlatTopology.model_construct(**dict(self) | expanded)
        try:
            flat.check()  # type: ignore[operator]
        except PlacedError as error:
            raise PlacedError(expansion.as_written(error.path), str(error)) from None
        return flat


class _Expansion:
    """Spends one budget on all ranges of a file, and remembers which written entry gave each result."""

    def __init__(self) -> None:
        self.budget = 4 * MOST_LINKS
        self.origins: dict[KeyPath, list[int]] = {}

    def names(self, path: KeyPath, patterns: Sequence[str]) -> list[str]:
        return self._joined(path, [self._names((*path, at), [one]) for at, one in enumerate(patterns)])

    def links(self, written: Sequence[RangedLink]) -> list[FlatLink]:
        parts, total = [], 0
        for index, link in enumerate(written):
            path = "links", index
            tails, heads = self._names((*path, "from"), link.tails), self._names((*path, "to"), link.heads)
            total += len(tails) * len(heads) if link.every_pair else max(len(tails), len(heads))
            if total > MOST_LINKS:
                raise PlacedError(path, f"{total} links up to here are more than the limit of {MOST_LINKS}")
            rest = {key: getattr(link, key) for key in (*CableForm.model_fields, "one_way")}
            with placed(path):
                pairs = list(link.pairs(tails, heads))
            parts.append([FlatLink.model_construct(tail=tail, head=head, **rest) for tail, head in pairs])
        return self._joined(("links",), parts)

    def uplinks(self, written: Sequence[RangedUplink]) -> list[Uplink]:
        parts, total = [], 0
        for index, uplink in enumerate(written):
            names = self._names(("uplinks", index, "from"), uplink.devices)
            groups = [names] if uplink._shared else [[name] for name in names]
            if (total := total + len(groups)) > MOST_SWITCHES:
                raise PlacedError(("uplinks", index), f"more uplinks than the limit of {MOST_SWITCHES}")
            rest = {key: getattr(uplink, key) for key in CableForm.model_fields}
            parts.append([Uplink.model_construct(devices=devices, **rest) for devices in groups])
        return self._joined(("uplinks",), parts)

    def as_written(self, path: KeyPath) -> KeyPath:
        for depth, key in enumerate(path):
            if isinstance(key, int):
                return (*path[:depth], self.origins[path[:depth]][key], *path[depth + 1 :])
        return path

    def _names(self, path: KeyPath, patterns: Sequence[str]) -> list[str]:
        self.budget -= sum(map(count_names, patterns))
        with placed(path):
            if self.budget < 0:
                raise InputError(f"the ranges stand for more names than the limit of {4 * MOST_LINKS}")
            return [checked_name(name) for pattern in patterns for name in expand_names(pattern)]

    def _joined(self, path: KeyPath, parts: list[list[Any]]) -> list[Any]:
        self.origins[path] = [index for index, part in enumerate(parts) for _ in part]
        return [item for part in parts for item in part]
