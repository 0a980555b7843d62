"""A machine from the matrix of `nvidia-smi topo -m`, whose cells are distances and not links."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import combinations, product

from synth.topology.flat import FlatTopology
from synth.topology.importers import nvlink
from synth.topology.importers.assumptions import Assumptions, guess
from synth.topology.importers.host import Device
from synth.topology.importers.inventory import Inventory
from synth.topology.importers.models import GpuModel
from synth.topology.importers.nics import Port
from synth.topology.importers.pcie import PcieLink
from synth.topology.importers.smi_matrix import Matrix
from synth.units import format_bandwidth

_DISTANCE = {"PIX": 1, "PXB": 2, "PHB": 3, "NODE": 3, "SYS": 4}
_ONE_SWITCH, _SWITCHES, _ONE_CPU, _CPUS = 1, 2, 3, 4


@dataclass(frozen=True)
class Measured:
    """What the machine itself can tell beyond its matrix."""

    model: GpuModel | None = None
    slots: Mapping[str, PcieLink] = field(default_factory=dict)  # by GPU label
    nic_speeds: Mapping[str, float] = field(default_factory=dict)  # by device name; 0 for one that is down
    pcie_matrix: Matrix | None = None  # shows the distances that NV cells hide


def read_smi(
    source: str, matrix: Matrix, assume: Assumptions, measured: Measured | None = None
) -> FlatTopology:
    measured = measured or Measured()
    wiring, model = _wiring(source, matrix, assume, assume.gpu_model or measured.model)
    nvlinks = wiring.links(nvlink.link_rate(source, wiring, model, assume))
    slot = assume.pcie_link or max(measured.slots.values(), default=None)
    if not slot:
        slot = PcieLink(model.pcie_generation if model else 3 if matrix.from_old_driver else 4)
        if not assume.pcie:
            text = f"took PCIe as Gen{slot.generation} x16, {format_bandwidth(slot.bandwidth)}"
            guess(source, text, "pcie=GENERATION (as in pcie=5 or pcie=4x8)")
    devices = _tree(source, measured.pcie_matrix or matrix, slot, assume)
    if not assume.pcie_link:
        for gpu, own_slot in measured.slots.items():
            devices[gpu].bandwidth = own_slot.bandwidth
    ports = [
        Port(name, devices[label], measured.nic_speeds.get(name, 0.0), alias=label)
        for label, name in matrix.nics.items()
        if measured.nic_speeds.get(name) != 0
    ]
    description = "A machine imported from nvidia-smi topo -m"
    gpus = [devices[gpu] for gpu in matrix.gpus]
    return Inventory(source, description, gpus, nvlinks, ports, slot.usual_socket_bandwidth).flat(assume)


def _wiring(
    source: str, matrix: Matrix, assume: Assumptions, model: GpuModel | None
) -> tuple[nvlink.Wiring, GpuModel | None]:
    codes = {pair: matrix.codes[pair] for pair in combinations(matrix.gpus, 2)}
    counts = {pair: int(code[2:]) for pair, code in codes.items() if code.startswith("NV")}
    if not counts and not assume.nvlink:
        if matrix.hides_nvlink:
            text = "took it to have no NVLink, but this looks like `topo -mp`, which hides it"
            guess(source, text, "nvlink=switched (with gpu=MODEL)")
        return nvlink.Wiring(), model
    if assume.nvlink == "none":
        return nvlink.Wiring(), model
    shown = nvlink.from_pair_counts(source, counts, model, assume.nvlink)
    if not model:
        model = nvlink.likely_model(shown)
        if not (assume.nvlink_rate and counts):
            text = f"took the GPUs as {model.name}, with {format_bandwidth(model.link_bandwidth)} per NVLink"
            guess(source, text, "gpu=MODEL (as in gpu=B200)")
    if assume.nvlink and (not counts or assume.nvlink in ("pairs", "cube-mesh")):
        return nvlink.from_layout(source, assume.nvlink, matrix.gpus, model), model
    return shown, model


def _tree(source: str, matrix: Matrix, slot: PcieLink, assume: Assumptions) -> dict[str, Device]:
    """Each label's device, under the switches and the CPU that its distances imply."""
    labels = [*matrix.gpus, *matrix.nics]

    def distances(one: list[str], other: list[str]) -> set[int]:
        return {_DISTANCE[code] for pair in product(one, other) if (code := matrix.codes[pair]) in _DISTANCE}

    def cores(group: list[str]) -> set[str]:
        return {matrix.affinity[label] for label in group if label in matrix.affinity}

    def within(most: int) -> Callable[[list[str], list[str]], bool]:
        return lambda one, other: max(distances(one, other), default=_CPUS) <= most

    def on_one_cpu(one: list[str], other: list[str]) -> bool:
        if cores(one) and cores(other):
            return bool(cores(one) & cores(other))
        return _CPUS not in distances(one, other)

    inner = _merged([[label] for label in labels], within(_ONE_SWITCH))
    outer = _merged(inner, within(_SWITCHES))
    cpus = _merged(_merged(outer, within(_ONE_CPU)), on_one_cpu)
    if not assume.pcie and any(_CPUS in distances(cpu, cpu) for cpu in cpus):
        text = "put GPUs with the same CPU affinity under one CPU, though SYS parts them, as in a VM"
        guess(source, f"{text}; their PCIe links may be shared or slower", "pcie=GENERATION (as in pcie=3x8)")

    above: dict[str, Device] = {}
    for index, cpu in enumerate(cpus):
        above |= dict.fromkeys(cpu, Device(f"cpu{index}"))
    for group in (*outer, *inner):
        above |= dict.fromkeys(group, Device(parent=above[group[0]], bandwidth=slot.bandwidth))
    return {label: Device(matrix.nics.get(label, label), above[label], slot.bandwidth) for label in labels}


def _merged(groups: list[list[str]], belong: Callable[[list[str], list[str]], bool]) -> list[list[str]]:
    """Unite groups until no two belong together. NV cells say nothing, so it may take a NIC to join GPUs."""
    while True:
        united: list[list[str]] = []
        for group in groups:
            if home := next((other for other in united if belong(other, group)), None):
                home += group
            else:
                united.append(list(group))
        if len(united) == len(groups):
            return united
        groups = united
