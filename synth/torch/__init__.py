"""Schedules in PyTorch: `attach(model)` for DDP and FSDP2, or `init_process_group("synth")` for any code."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("synth.torch needs PyTorch; pip install 'collsynth[torch]'", name="torch")

from synth.runtime.bootstrap.torch import TorchGroup
from synth.torch import process_group
from synth.torch.adamw import ShardedAdamW
from synth.torch.dispatcher import traffic
from synth.torch.models import attach

process_group.register()

__all__ = ["ShardedAdamW", "TorchGroup", "attach", "traffic"]
