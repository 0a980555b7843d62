"""What a call does beyond its operator, as far as that shapes its plan and its kernels."""

from __future__ import annotations

from typing import NamedTuple

from synth.runtime.lowering.epilogue import EpilogueCode
from synth.runtime.lowering.wires import Narrowing
from synth.schedule.wire import GROUP_BYTES

ALIGNMENT = 16


class Compute(NamedTuple):
    """A call has one of the two at most: narrow wires would round what an epilogue has worked out."""

    wire: Narrowing | None = None
    epilogue: EpilogueCode | None = None

    @property
    def line_bytes(self) -> int:
        """Of a row of the caller's array, if the epilogue needs those whole; else 0."""
        return self.epilogue.line_bytes if self.epilogue else 0

    @property
    def grain(self) -> int:
        """The bytes that are never cut apart."""
        return GROUP_BYTES if self.wire else self.line_bytes or ALIGNMENT


PLAIN = Compute()
