"""Synthesize, verify and run collective-communication schedules for a GPU cluster."""

from importlib import import_module
from typing import TYPE_CHECKING

from synth.errors import InputError as InputError
from synth.errors import InvalidScheduleError as InvalidScheduleError
from synth.errors import SynthError as SynthError
from synth.version import __version__ as __version__

# Imported on first use, so that a program that only runs schedules never loads a solver.
_HOMES = {
    "CustomCollective": "synth.collective.custom",
    "Halo": "synth.collective.halo",
    "Program": "synth.schedule.builder",
    "Reshard": "synth.collective.reshard",
    "advise": "synth.nccl.advice.request",
    "bound": "synth.solvers.bounds",
    "benchmark": "synth.bench.launch",
    "calibrate": "synth.bench.launch",
    "check": "synth.report.check",
    "exact": "synth.solvers.exact.decide",
    "export": "synth.interop.exporters",
    "exports_to": "synth.interop.msccl.export.files",
    "import_msccl": "synth.interop.msccl.importer",
    "write_report": "synth.report.write",
    "cost": "synth.schedule.cost",
    "load_collective": "synth.collective.file",
    "load_schedule": "synth.schedule.file",
    "load_topology": "synth.topology.load",
    "predict": "synth.nccl.prediction",
    "save_schedule": "synth.schedule.file",
    "solve": "synth.solvers.search",
    "verify": "synth.schedule.verify",
}

if TYPE_CHECKING:
    from synth.bench.launch import benchmark as benchmark
    from synth.bench.launch import calibrate as calibrate
    from synth.collective.custom import CustomCollective as CustomCollective
    from synth.collective.file import load_collective as load_collective
    from synth.collective.halo import Halo as Halo
    from synth.collective.reshard import Reshard as Reshard
    from synth.interop.exporters import export as export
    from synth.interop.msccl.export.files import exports_to as exports_to
    from synth.interop.msccl.importer import import_msccl as import_msccl
    from synth.nccl.advice.request import advise as advise
    from synth.nccl.prediction import predict as predict
    from synth.report.check import check as check
    from synth.report.write import write_report as write_report
    from synth.schedule.builder import Program as Program
    from synth.schedule.cost import cost as cost
    from synth.schedule.file import load_schedule as load_schedule
    from synth.schedule.file import save_schedule as save_schedule
    from synth.schedule.verify import verify as verify
    from synth.solvers.bounds import bound as bound
    from synth.solvers.exact.decide import exact as exact
    from synth.solvers.search import solve as solve
    from synth.topology.load import load_topology as load_topology
else:
    __all__ = ["InputError", "InvalidScheduleError", "SynthError", "__version__", *_HOMES]

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'synth' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__():
        return sorted({*globals(), *__all__})
