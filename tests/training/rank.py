"""What one rank of a test knows, and how it records its checks."""

import faulthandler
import importlib.util
import os
import traceback
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import synth.torch
from synth.runtime.bootstrap.launchers import join
from tests.training.schedules import paths

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "transformer.py"
_spec = importlib.util.spec_from_file_location("transformer", EXAMPLE)
transformer = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(transformer)

PATIENCE = 120


class Rank:
    def __init__(self, device, schedules, folder, timeout):
        self.device, self.folder, self.timeout = device, folder, timeout
        self.files = [str(path) for path in paths(schedules)]
        self.group = join(PATIENCE)
        self.number, self.ranks = self.group.rank, self.group.size
        self.stock = "nccl" if device.type == "cuda" else "gloo"
        self._worlds, self._check = 0, ""
        os.environ.update(SYNTH_CACHE=str(folder / "cache"), GLOO_SOCKET_IFNAME="lo")

    def meet(self, value=None):
        return self.group.exchange(value, "go on with the test", PATIENCE)

    @contextmanager
    def world(self, backend, timeout=None, device_id=None, **variables):
        """A fresh default group, so that no check depends on another."""
        self._worlds += 1
        with mock.patch.dict(os.environ, variables):
            dist.init_process_group(
                backend,
                f"file://{self.folder}/store-{self._check}-{self._worlds}",
                timedelta(seconds=timeout or self.timeout),
                self.ranks,
                self.number,
                device_id=device_id,
            )
            synth.torch.traffic(reset=True)
            try:
                yield
            except BaseException:
                if self.device.type == "cuda":
                    dist.distributed_c10d._abort_process_group()  # destroying would wait for stuck calls
                raise
            finally:
                if dist.is_initialized():
                    dist.destroy_process_group()

    def forced_world(self, **options):
        return self.world("synth", SYNTH_SCHEDULES=os.pathsep.join(self.files), SYNTH_FORCE="1", **options)

    def tensor(self, values, dtype=torch.float32):
        return torch.as_tensor(values).to(self.device, dtype)

    def record(self, name, check):
        """Leave a file with the traceback, which is empty if the check has passed."""
        self._worlds, self._check, verdict = 0, name, ""
        try:
            # The product's own deadline would end the process, and hide where each rank was stuck.
            with (self.folder / f"stack-{name}.{self.number}").open("w") as stack:
                faulthandler.dump_traceback_later(0.8 * self.timeout, file=stack)
                check(self)
        except KeyboardInterrupt:
            raise
        except BaseException:  # pytest's own failures are no exceptions
            verdict = traceback.format_exc()
        faulthandler.cancel_dump_traceback_later()
        (self.folder / f"{name}.{self.number}").write_text(verdict)
