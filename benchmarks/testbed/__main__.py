"""Shaped links, for docs/results.md. It needs root, takes 12 minutes, and exits 1 on a missed target.

python -m benchmarks.testbed [CASE...]
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from typing import Any

import numpy as np

from benchmarks.testbed import sandbox
from benchmarks.testbed.cases import CASES, Case
from synth.errors import InputError, SynthError

_SECONDS_PER_CASE = 900
_TIME, _TIME_BEHIND_SWITCHES, _SPEED_UP, _RATE = 0.15, 0.20, 0.10, 0.10
_TIMES_HEADER = """\
| Case | Collective | Synthesized: modelled, measured | Ring: modelled, measured | gloo's own \
| Speed-up: modelled, measured |
|---|---|--:|--:|--:|--:|"""
_RATES_HEADER = """\
| Case | Links | Rates found | Largest error | Probes |
|---|--:|--:|--:|--:|"""


def _off(measured: float, expected: float, allowed: float) -> str:
    error = measured / expected - 1
    return f"{error:+.0%}" + (" MISSED" if abs(error) > allowed else "")


def _times_row(case: Case, name: str, found: dict[str, Any]) -> str:
    allowed = _TIME_BEHIND_SWITCHES if case.shaped().switches else _TIME
    model = found["predicted"]
    real = {way: statistics.median(samples) for way, samples in found["seconds"].items()}
    modelled_gain, gain = (times["ring"] / times["synthesized"] for times in (model, real))
    cells = [
        case.title,
        f"{name}, {found['size'] / 2**20:.0f} MiB" + " MISSED (wrong)" * bool(found["wrong"]),
    ]
    cells += [f"{model[way]:.3f}, {real[way]:.3f} ({_off(real[way], model[way], allowed)})" for way in model]
    cells += [
        f"{real['gloo']:.2f}",
        f"{modelled_gain:.2f}, {gain:.2f} ({_off(gain, modelled_gain, _SPEED_UP)})",
    ]
    return f"| {' | '.join(cells)} |"


def _rates_row(case: Case, found: dict[str, Any]) -> str:
    figures, shaped = np.array(found["figures"]), case.shaped().bandwidth
    worst = np.abs(figures / shaped - 1).argmax()
    rates = ", ".join(f"{rate / 1e6:.2f}" for rate in np.unique(figures))
    cells = case.title, len(shaped) // 2, rates, _off(figures[worst], shaped[worst], _RATE), found["probes"]
    return f"| {' | '.join(map(str, cells))} |"


def main(names: list[str]) -> int:
    if unknown := set(names) - set(CASES):
        raise InputError(f"there is no case {min(unknown)!r}; the cases are {', '.join(CASES)}")
    sandbox.check()
    times, rates = [], []
    print(_TIMES_HEADER, flush=True)
    for name in names or CASES:
        command = [sys.executable, "-m", "benchmarks.testbed.trial", name]
        found = json.loads(sandbox.run(command, _SECONDS_PER_CASE))
        rates.append(_rates_row(CASES[name], found["calibration"]))
        for collective in found["collectives"].items():
            times.append(_times_row(CASES[name], *collective))
            print(times[-1], flush=True)
    print("\nSeconds, measured on shaped links.\n", _RATES_HEADER, *rates, sep="\n")
    print("\nMB/s, measured on shaped links.")
    return int(any("MISSED" in row for row in times + rates))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)}; by default all")
    try:
        sys.exit(main(parser.parse_args().cases))
    except SynthError as error:
        sys.exit(f"error: {error}")
