"""Where each rank physically runs. Bus ids name the GPUs, since CUDA's numbers follow the environment."""

from __future__ import annotations

import ctypes
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from synth.runtime.backend import GPU_BACKENDS
from synth.runtime.group import Group


class Seat(NamedTuple):
    host: str
    boot: str  # tells apart machines of the same name
    gpu: str  # such as 0000:3b:00
    visible: Sequence[str]  # the GPUs that nvidia-smi lists here, in its order; a container may hide some


def seats_of(group: Group, backend: str, timeout: float) -> list[Seat] | None:
    """Every rank's seat; None if links cannot matter: on the host, or where ranks share a GPU."""
    if backend not in GPU_BACKENDS:
        return None
    seats = [Seat(*seat) for seat in group.exchange(own_seat(), "name its GPU", timeout)]
    return seats if len({(seat.host, seat.boot, seat.gpu) for seat in seats}) == len(seats) else None


def by_host(seats: Sequence[Seat]) -> list[list[int]]:
    """The ranks of each host, with the hosts in the order of their first ranks."""
    ranks: dict[tuple[str, str], list[int]] = {}
    for rank, seat in enumerate(seats):
        ranks.setdefault((seat.host, seat.boot), []).append(rank)
    return list(ranks.values())


def own_seat() -> Seat:
    from cupy.cuda import Device

    domain, bus, device = (int(part, 16) for part in Device().pci_bus_id.partition(".")[0].split(":"))
    boot = ""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return Seat(socket.gethostname(), boot, _bus_id(domain, bus, device), _listed_by_nvml())


@cache
def _listed_by_nvml() -> list[str]:
    """NVML ignores CUDA_VISIBLE_DEVICES. Without it, only the GPUs that ranks sit on are known."""
    found, count, handle = [], ctypes.c_uint(), ctypes.c_void_p()
    info = (ctypes.c_uint * 32)()  # room for nvmlPciInfo_t: 16 characters, then domain, bus and device
    with suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2():
            return []
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        for index in range(count.value):
            denied = nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
            if not denied and not nvml.nvmlDeviceGetPciInfo_v3(handle, info):
                found.append(_bus_id(*info[4:7]))
        nvml.nvmlShutdown()
    return found


def _bus_id(domain: int, bus: int, device: int) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}"
