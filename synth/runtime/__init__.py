"""Executing schedules: one plan per rank, and one thin backend per transport."""

from synth.runtime.bootstrap.gpus import claim_gpu
from synth.runtime.bootstrap.group import CommunicationError
from synth.runtime.bootstrap.launchers import subgroup
from synth.runtime.bootstrap.threads import run_threads
from synth.runtime.communicator import Communicator
from synth.runtime.epilogues import Epilogue, Shard, add_rms_norm
from synth.runtime.startup import synthesize

__all__ = [
    "CommunicationError",
    "Communicator",
    "Epilogue",
    "Shard",
    "add_rms_norm",
    "claim_gpu",
    "run_threads",
    "subgroup",
    "synthesize",
]
