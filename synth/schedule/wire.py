"""Narrow wires: the sends of a sum that carry its values in fewer bits."""

from __future__ import annotations

from typing import NamedTuple

from synth.arrays import Ints

GROUP_BYTES = 512


class WireKind(NamedTuple):
    """`GROUP_BYTES` of `data` cross a link as `packed_bytes` in `format`, a scale included."""

    data: str
    format: str
    packed_bytes: int

    @property
    def ratio(self) -> float:
        return self.packed_bytes / GROUP_BYTES

    @property
    def error(self) -> float:
        """Of one rounding, relative to the value."""
        return 2.0**-8 if self.format == "bfloat16" else 2.0**-4


WIRES = {
    "bfloat16": WireKind("float32", "bfloat16", 256),
    "float8": WireKind("float32", "float8", 132),
    "bfloat16:float8": WireKind("bfloat16", "float8", 260),
}


class Wire(NamedTuple):
    """The sends of stored chunk c are narrow from step `since[c]` on. `name` is a key of `WIRES`."""

    name: str
    since: Ints
