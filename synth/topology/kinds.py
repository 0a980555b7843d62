"""The one table of real hardware: kinds of link, GPU models, and what a step and a call cost.

A figure marked *fitted* comes from benchmarks/prediction.py, out of the published measurements that
benchmarks/curves.json lists with their addresses. NCCL's figures are from version 2.30.7.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from synth.documents import suggestion
from synth.errors import InputError

STEP_OVERHEAD = 1e-6  # of a step inside the fused kernel
HOST_STEP_OVERHEAD = 4e-6  # of a step that sends through host memory
NETWORK_STEP_OVERHEAD = 10e-6  # of a group of NCCL's sends and receives
LAUNCH = 2.3e-6  # of a call; fitted to hand-written kernels
TRUNK_LATENCY = 0.3e-6  # between two switches of a network

# Per backend, the overheads of a step: in peer memory, through host memory, and between machines.
STEP_OVERHEADS = {
    "fused": (STEP_OVERHEAD, 0.0, 0.0),
    "nccl": (NETWORK_STEP_OVERHEAD, 0.0, 0.0),
    "mixed": (STEP_OVERHEAD, HOST_STEP_OVERHEAD, NETWORK_STEP_OVERHEAD),
    "auto": (STEP_OVERHEAD, HOST_STEP_OVERHEAD, NETWORK_STEP_OVERHEAD),
}


class Kind(NamedTuple):
    """`efficiency` is the share of the line rate that is delivered. The times are those of one cable."""

    efficiency: float
    latency: float
    overhead: float


KINDS = {
    # The latency is that of Shah et al., "TACCL", 2023. The overhead is fitted to hand-written kernels.
    "nvlink": Kind(0.80, 0.7e-6, 0.27e-6),
    "xgmi": Kind(0.72, 0.7e-6, 0.27e-6),  # the efficiency is fitted; the times are assumed to be NVLink's
    # Gen5 x16 feeds a NIC with 49 of its 63 GB/s, as measured in
    # https://github.com/NVIDIA/nccl-tests/issues/232. The times are assumed.
    "pcie": Kind(0.80, 0.5e-6, 0.27e-6),
    # 21 to 22 GB/s between two EPYC (blog.chlc.cc/p/rtx4090-gpudirect-p2p-unlocked), of an assumed 64.
    "socket": Kind(0.33, 0.5e-6, 0.27e-6),
    # These efficiencies are fitted, and so are the latencies of the last three. The rest is assumed.
    "infiniband": Kind(0.98, 1.3e-6, 0.2e-6),
    "roce": Kind(0.91, 3e-6, 0.2e-6),
    "efa": Kind(0.75, 21e-6, 0.2e-6),
    "slingshot": Kind(0.66, 3.3e-6, 0.2e-6),
    "tcp": Kind(0.94, 27e-6, 0.2e-6),  # Google's GPUDirect-TCPXO; plain sockets deliver far less
}
NVLINK_EFFICIENCY = {"volta": 0.90, "ampere": 0.75, "hopper": 0.83, "blackwell": 0.76}  # fitted
# The share of the line rate that NCCL plans with (src/graph/topo.h; RCCL for xGMI). It takes NICs at theirs.
PLANNED_SHARE = {"nvlink": 0.8, "xgmi": 0.75, "pcie": 12 / 15.75, "socket": 0.25}
_PLANNED_NVLINK = {"pascal": 18 / 20, "hopper": 20.6 / 25, "blackwell": 40.1 / 50}
LL_SECONDS = 2e-6  # what the kernel's LL protocol saves in a step, and so may add on the links
PEER_KINDS = "nvlink", "xgmi"
NETWORK_KINDS = "infiniband", "roce", "efa", "slingshot", "tcp"


class GpuModel(NamedTuple):
    name: str
    family: str
    pcie_generation: int
    links: int  # NVLinks, or AMD's xGMI links
    link_bandwidth: float  # the line rate of one, each way

    @property
    def peer_access(self) -> bool:
        """Over PCIe. The drivers of GeForce cards refuse it."""
        return not re.fullmatch("GTX.*|RTX[2-5]0[89]0", self.name)

    @property
    def nvls_efficiency(self) -> float:
        """The share of NVLink's delivered rate that NVLS reaches, by NCCL's tuning.cc; 0 without it."""
        return {"hopper": 0.85, "blackwell": 0.74}.get(self.family, 0.0)


MODELS = {
    name: GpuModel(name, *figures)
    for names, figures in {
        "P100": ("pascal", 3, 4, 20e9),
        "V100 V100S": ("volta", 3, 6, 25e9),
        "RTX2080 RTX8000": ("volta", 3, 2, 25e9),
        "A100": ("ampere", 4, 12, 25e9),
        "A800": ("ampere", 4, 8, 25e9),
        "A30": ("ampere", 4, 4, 25e9),
        "RTX3090 A40 A4500 A5000 A6000": ("ampere", 4, 4, 14e9),
        "H100 H200 H20 GH200": ("hopper", 5, 18, 25e9),
        "H800": ("hopper", 5, 8, 25e9),
        "B200 GB200": ("blackwell", 5, 18, 50e9),
        "B300 GB300": ("blackwell", 6, 18, 50e9),
        "VR200": ("blackwell", 6, 36, 50e9),  # Rubin, whose other figures are taken to be Blackwell's
        "MI50 MI60": ("cdna", 4, 2, 46e9),
        "MI100": ("cdna", 4, 3, 46e9),
        "MI210 MI250 MI250X": ("cdna", 4, 8, 50e9),
        "MI300A MI300X MI325X": ("cdna", 5, 7, 64e9),
        "MI350X MI355X": ("cdna", 5, 7, 76.8e9),
        "K80 M60 P40 GTX1070 GTX1080": ("pascal", 3, 0, 0.0),
        "T4": ("volta", 3, 0, 0.0),
        "A10 A10G L4 L20 L40 L40S A4000 RTX3080 RTX4080 RTX4090 RTX6000ADA": ("ampere", 4, 0, 0.0),
        "RTX5080 RTX5090 RTXPRO6000 GB10": ("blackwell", 5, 0, 0.0),
    }.items()
    for name in names.split()
}


def efficiency_of(kind: str, gpu: str) -> float:
    """A link of no kind delivers all that the file says."""
    if kind == "nvlink":
        return NVLINK_EFFICIENCY.get(family_of(gpu), KINDS[kind].efficiency)
    return KINDS[kind].efficiency if kind else 1.0


def planned_share(kind: str, gpu: str) -> float:
    if kind == "nvlink":
        return _PLANNED_NVLINK.get(family_of(gpu), PLANNED_SHARE[kind])
    return PLANNED_SHARE.get(kind, 1.0)


def family_of(gpu: str) -> str:
    return MODELS[gpu].family if gpu else ""


def model_named(product: str) -> GpuModel | None:
    """The model in a product name such as `NVIDIA A100-SXM4-80GB` or `GeForce RTX 3090`."""
    words = re.findall(r"[A-Z0-9]+", product.upper())
    phrases = ("".join(words[start : start + length]) for length in (3, 2, 1) for start in range(len(words)))
    return next((MODELS[phrase] for phrase in phrases if phrase in MODELS), None)


def known_model(name: str) -> str:
    if model := model_named(name):
        return model.name
    raise InputError(
        f"unknown GPU {name[:40]!r}{suggestion(name, MODELS)} The models are {', '.join(MODELS)}"
    )


def known_kind(name: str, kinds: tuple[str, ...] = tuple(KINDS)) -> str:
    if (kind := name.strip().lower()) not in kinds:
        raise InputError(
            f"unknown kind {name[:40]!r}{suggestion(name, kinds)} The kinds are {', '.join(kinds)}"
        )
    return kind
