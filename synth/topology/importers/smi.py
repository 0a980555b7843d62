"""A machine from the matrix of `nvidia-smi topo -m`, whose cells are distances and not links."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import product

from synth.arrays import bucketed
from synth.topology.flat import FlatTopology
from synth.topology.importers import nvlink
from synth.topology.importers.assumptions import Assumptions, guess
from synth.topology.importers.clues import NicState, named_model, nic_states
from synth.topology.importers.hardware import C2C_BANDWIDTH, PcieLink, could_be, nic_family
from synth.topology.importers.inventory import Inventory, NicPort, PciDevice, cpus_above, usual_slot
from synth.topology.importers.paste import plain
from synth.topology.importers.smi_matrix import Matrix, has_rows, parse_matrices
from synth.topology.kinds import MODELS, GpuModel
from synth.words import listed

FORMAT, DESCRIBES = "the output of nvidia-smi topo -m", "machine"

_DISTANCE = {"PIX": 1, "PXB": 2, "PHB": 3, "NODE": 3, "SYS": 4}
_ONE_SWITCH, _SWITCHES, _ONE_CPU, _CPUS = 1, 2, 3, 4


@dataclass(frozen=True)
class Measured:
    """What the machine itself, or the rest of a paste, tells beyond the matrix."""

    model: GpuModel | None = None
    slots: Mapping[str, PcieLink] = field(default_factory=dict)  # by GPU label
    nics: Mapping[str, NicState] = field(default_factory=dict)  # by device name
    pcie_matrix: Matrix | None = None  # shows the distances that NV cells hide


def recognises(text: str) -> bool:
    return has_rows(text)


def read(source: str, text: str, assume: Assumptions) -> FlatTopology:
    matrix, pcie_matrix = parse_matrices(source, text)
    text = plain(text)
    most = max(matrix.nvlinks.values(), default=0)
    model = None if assume.gpu else named_model(source, text, lambda one: could_be(one, "nvlink", most))
    return machine_from(source, matrix, assume, Measured(model, {}, nic_states(text), pcie_matrix))


def machine_from(source: str, matrix: Matrix, assume: Assumptions, measured: Measured) -> FlatTopology:
    named = assume.gpu_model or measured.model
    if matrix.hides_nvlink and not (matrix.nvlinks or assume.nvlink or (named and not named.links)):
        text = "took it to have no NVLink, but this looks like `topo -mp`, which hides it"
        guess(source, text, "nvlink=switched (with gpu=MODEL)")
    model = named or _superchip(source, matrix)
    wiring, model = nvlink.of_matrix(source, matrix.gpus, matrix.nvlinks, model, assume)
    nvlinks = wiring.links(nvlink.link_rate(source, wiring, model, assume), model)
    is_grace = model and model.name in C2C_BANDWIDTH
    slots = {} if is_grace or assume.pcie_link else measured.slots  # Grace's GPUs have a token PCIe link
    generation = model.pcie_generation if model else 3 if matrix.from_old_driver else 4
    slot = assume.pcie_link or max(slots.values(), default=None) or usual_slot(source, generation, assume)
    devices = _tree(source, measured.pcie_matrix or matrix, slot, assume)
    gpus = [devices[gpu] for gpu in matrix.gpus]
    for gpu, own_slot in slots.items():
        devices[gpu].bandwidth = own_slot.bandwidth
    if is_grace:
        _deal_out([devices[nic] for nic in matrix.nics], gpus)
    ports = _ports(source, matrix, devices, measured.nics, assume)
    description = "A machine imported from nvidia-smi topo -m"
    inventory = Inventory(source, description, gpus, nvlinks, ports, slot.usual_socket_bandwidth, model)
    return inventory.flat(assume, is_named=bool(named))


def _superchip(source: str, matrix: Matrix) -> GpuModel | None:
    counts = set(matrix.nvlinks.values())
    if not matrix.has_gpu_memory_nodes or len(matrix.gpus) > 4 or counts - {6, 18}:
        return None
    # Two GB200 share a CPU, and each GH200 has its own.
    model = MODELS["GB200" if len(set(matrix.affinity.values())) < len(matrix.gpus) else "GH200"]
    guess(source, f"took the GPUs as {model.name}, since their memory has NUMA nodes", "gpu=MODEL")
    return model


def _deal_out(nics: list[PciDevice], gpus: list[PciDevice]) -> None:
    """Grace's NICs may be SYS to every GPU, though each hangs on the CPU of some. They go there in order."""
    homeless = [nic for nic in nics if cpus_above([nic])[0] not in cpus_above(gpus)]
    cards = bucketed(homeless, lambda nic: list(nic.ancestors())[-2])
    for alike in bucketed(cards, lambda card: len(cards[card])).values():
        for index, card in enumerate(alike):
            card.parent = cpus_above([gpus[index * len(gpus) // len(alike)]])[0]


def _ports(
    source: str,
    matrix: Matrix,
    devices: Mapping[str, PciDevice],
    states: Mapping[str, NicState],
    assume: Assumptions,
) -> list[NicPort]:
    """Those that are not known to be down. The matrix may lack the NICs of EFA and Slingshot."""
    cards = {name: (label, devices[label]) for label, name in matrix.nics.items()}
    unshown = [name for name in states if name not in cards and nic_family(name).kind in ("efa", "slingshot")]
    for index, name in enumerate(unshown):
        gpu = devices[matrix.gpus[index * len(matrix.gpus) // len(unshown)]]
        cards[name] = "", PciDevice(name, gpu.parent, gpu.bandwidth)
    if unshown and not assume.nics:
        guess(
            source,
            f"the matrix lacks {listed(unshown, 3)}; put them beside the GPUs in order",
            "nics=NAME,NAME",
        )
    wanted = {name.lower() for name in assume.nics or []}
    ports = []
    for name, (label, card) in cards.items():
        speed, kind = states.get(name, NicState())
        if speed != 0 or wanted & {name.lower(), label}:
            ports.append(NicPort(name, card, speed or 0.0, label, kind=kind))
    return ports


def _tree(source: str, matrix: Matrix, slot: PcieLink, assume: Assumptions) -> dict[str, PciDevice]:
    """Each label's device, under the switches and the CPU that its distances imply."""
    labels = [*matrix.gpus, *matrix.nics]

    def distances(one: list[str], other: list[str]) -> set[int]:
        return {_DISTANCE[code] for pair in product(one, other) if (code := matrix.codes[pair]) in _DISTANCE}

    def cores(group: list[str]) -> set[str]:
        return {matrix.affinity[label] for label in group if label in matrix.affinity}

    def within(most: int) -> Callable[[list[str], list[str]], bool]:
        return lambda one, other: max(distances(one, other), default=_CPUS) <= most

    def on_one_cpu(one: list[str], other: list[str]) -> bool:
        is_near = _CPUS not in distances(one, other)
        if cores(one) and cores(other):
            return bool(cores(one) & cores(other)) and (is_near or not trusts_sys)
        return is_near

    # VMs and some CPUs show SYS within one socket, and then only the affinity parts the sockets. A matrix
    # with PHB or NODE is not of those, and an affinity that all GPUs share says less than any switch does.
    shown = distances(matrix.gpus, labels)
    trusts_sys = _ONE_CPU in shown or (len(cores(matrix.gpus)) == 1 and bool(shown - {_CPUS}))

    inner = _merged([[label] for label in labels], within(_ONE_SWITCH))
    outer = _merged(inner, within(_SWITCHES))
    cpus = _merged(_merged(outer, within(_ONE_CPU)), on_one_cpu)
    if not assume.pcie and any(_CPUS in distances(cpu, cpu) for cpu in cpus):
        text = "put GPUs with the same CPU affinity under one CPU, though SYS parts them, as in a VM"
        guess(source, f"{text}; their PCIe links may be shared or slower", "pcie=GENERATION (as in pcie=3x8)")

    above: dict[str, PciDevice] = {}
    for index, cpu in enumerate(cpus):
        above |= dict.fromkeys(cpu, PciDevice(f"cpu{index}"))
    for group in (*outer, *inner):
        above |= dict.fromkeys(group, PciDevice(parent=above[group[0]], bandwidth=slot.bandwidth))
    return {label: PciDevice(matrix.nics.get(label, label), above[label], slot.bandwidth) for label in labels}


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
