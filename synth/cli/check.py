"""`synth check`: test every transport on these GPUs, beside NCCL."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

import synth
from synth.cli import options
from synth.cli.output import print_json
from synth.errors import SynthError


def check(
    quick: Annotated[bool, Option("--quick", help="Only an allreduce, at two small sizes.")] = False,
    timeout: options.Timeout = 60,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Save the page, for a bug report.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Test every transport on these GPUs, and time it beside NCCL and the predictions.

    It starts one rank per GPU, or four that share the only one, or joins the ranks of torchrun, mpirun or
    srun.
    """
    with options.naming("timeout"):
        found = synth.check(output, quick=quick, timeout=timeout, progress=partial(print, file=sys.stderr))
    if found is None:
        return
    if as_json:
        print_json(found.as_json())
    else:
        print(found.page, end="")
    if not found.passed:
        raise SynthError(found.verdict.removeprefix("Failed: "))
