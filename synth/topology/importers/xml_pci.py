"""The PCIe tree in NCCL's XML: its CPUs, its bridges, and which of the leaves are GPUs and NICs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from synth.errors import InputError
from synth.topology.importers.assumptions import Assumptions, guess
from synth.topology.importers.hardware import (
    GENERATION_BY_GT_PER_S,
    PcieLink,
)
from synth.topology.importers.inventory import NicPort, PciDevice
from synth.topology.importers.paste import MOST_DEVICES
from synth.topology.importers.xml_tree import Element
from synth.topology.kinds import KINDS
from synth.units import format_bandwidth
from synth.words import listed

_NVIDIA, _AMD = 0x10DE, 0x1002
_NETWORK, _DISPLAY, _BRIDGE, _ACCELERATOR = 0x02, 0x03, 0x06, 0x12
_VIRTUAL_INTERFACE = re.compile(r"lo$|br-|(docker|cali|tunl|veth|virbr|flannel|cni|cilium|lxc|vxlan|kube)")
_IMPLAUSIBLY_SLOW = 1 / 8  # of the GPU below; real bridges of a half and a quarter exist


@dataclass(eq=False)
class PciNode:
    """A <cpu> or a <pci>, and its place in the tree."""

    element: Element
    device: PciDevice

    @property
    def busid(self) -> str:
        return self.element.text("busid").lower()

    @property
    def base_class(self) -> int | None:
        code = self.element.number("class")
        return None if code is None else code >> 16

    @property
    def gpu(self) -> Element | None:
        return next(self.element.all("gpu"), None)

    @property
    def stated_link(self) -> PcieLink | None:
        speed = re.match(r"([0-9]{1,2}(?:\.[0-9])?) ?GT/s", self.element.text("link_speed"), re.IGNORECASE)
        generation = GENERATION_BY_GT_PER_S.get(float(speed[1])) if speed else None
        lanes = re.fullmatch("x?([0-9]{0,9})", self.element.text("link_width"))
        width = int(lanes[1] or 0) if lanes else 0
        return PcieLink(generation, width if 0 < width <= 32 else 16) if generation and lanes else None

    def is_named(self, busids: list[str]) -> bool:
        """Whether one of these is its bus ID, or the end of it."""
        return any(f":{self.busid}".endswith(f":{busid.lower()}") for busid in busids)


def read_nodes(system: Element) -> list[PciNode]:
    cpus = list(system.all("cpu"))
    for stray in system.all("pci", "gpu"):
        raise stray.error("it is outside any CPU; put it inside a <cpu>")
    devices: dict[str, PciDevice] = {}
    nodes: list[PciNode] = []
    for index, cpu in enumerate(cpus):
        numa = cpu.number("numaid")
        name = f"cpu{index if numa is None or numa < 0 else numa}"
        nodes += _subtree(PciNode(cpu, devices.setdefault(name, PciDevice(name))))
    return nodes


def _subtree(node: PciNode) -> Iterator[PciNode]:
    yield node
    for child in node.element.all("pci"):
        yield from _subtree(PciNode(child, PciDevice(parent=node.device)))


def find_gpus(source: str, nodes: list[PciNode], assume: Assumptions) -> list[PciNode]:
    """The GPUs, named and in rank order."""
    leaves = [node for node in nodes if node.element.tag == "pci" and not any(node.element.all("pci"))]
    if assume.busids:
        for busid in assume.busids:
            if (count := sum(leaf.is_named([busid]) for leaf in leaves)) != 1:
                choices = listed((leaf.busid for leaf in leaves), 32)
                raise InputError(
                    f"{source}: {count} devices have the bus ID {busid!r}; choose from {choices}"
                )
        gpus = [leaf for leaf in leaves if leaf.is_named(assume.busids)]
    else:
        gpus = [leaf for leaf in leaves if leaf.gpu] or list(filter(_has_gpu_class, leaves))
        if unused := [leaf.busid for leaf in leaves if _has_gpu_class(leaf) and leaf not in gpus]:
            guess(
                source,
                f"left out {listed(unused)}, which unlike the other GPUs have no <gpu>",
                "busids=ID,ID",
            )
        unknown = [leaf.busid for leaf in leaves if leaf.base_class is None and not leaf.element.children]
        if unknown and not gpus:
            raise InputError(
                f"{source}: it does not say which of its PCI devices ({listed(unknown, 32)}) are GPUs; name "
                "them with --assume busids=ID,ID and --assume gpu=MODEL, or give the output of "
                "`nvidia-smi topo -m` or the file that NCCL_TOPO_DUMP_FILE makes on that machine"
            )
        if unknown:
            guess(source, f"took {listed(unknown)}, which have no class, not to be GPUs", "busids=ID,ID")
    if not 0 < len(gpus) <= MOST_DEVICES:
        raise InputError(
            f"{source}: it has {len(gpus)} GPUs; expected 1 to {MOST_DEVICES} <pci> elements with a <gpu> "
            'inside or with class="0x030200"'
        )
    seen = set()
    for node in gpus:
        if node.busid in seen or not node.busid:
            raise node.element.error("each GPU needs a busid of its own; add or correct it")
        seen.add(node.busid)
    gpus.sort(key=lambda node: node.busid)
    indices = _numbering(gpus, "dev") or list(range(len(gpus)))
    for node, index in zip(gpus, indices, strict=True):
        node.device.name = f"gpu{index}"
    ranks = dict(zip(gpus, _numbering(gpus, "rank") or indices, strict=True))
    return sorted(gpus, key=ranks.__getitem__)


def _has_gpu_class(node: PciNode) -> bool:
    """A management controller's display has the class of a GPU, but not the vendor."""
    vendors = (_NVIDIA, _AMD, None, 0, 0xFFFF)
    return node.base_class in (_DISPLAY, _ACCELERATOR) and node.element.number("vendor") in vendors


def _numbering(gpus: list[PciNode], attribute: str) -> list[int] | None:
    numbers = [number for node in gpus if node.gpu and (number := node.gpu.number(attribute)) is not None]
    return numbers if len(set(numbers)) == len(gpus) and min(numbers) >= 0 else None


def set_link_rates(
    source: str, nodes: list[PciNode], gpus: list[PciNode], usual: PcieLink, assume: Assumptions
) -> None:
    """Give every device the bandwidth of its link upwards. `usual` stands in where the file has none."""
    for node in nodes:
        node.device.bandwidth = (assume.pcie_link or node.stated_link or usual).bandwidth
    if assume.pcie:
        return
    fastest_below: dict[PciDevice, float] = {}
    for gpu in gpus:
        for device in gpu.device, *gpu.device.ancestors():
            fastest_below[device] = max(gpu.device.bandwidth, fastest_below.get(device, 0))
    in_use = [node for node in nodes if node.device in fastest_below and node.device.parent]
    if silent := [node.busid for node in in_use if not node.stated_link]:
        text = f"took PCIe Gen{usual.generation} x16 for {listed(silent, 2)}, where it gives no speed"
        guess(source, text, "pcie=GENERATION (as in pcie=5 or pcie=4x8)")
    slow = [
        node for node in in_use if node.device.bandwidth <= _IMPLAUSIBLY_SLOW * fastest_below[node.device]
    ]
    if slow and not assume.bridges:
        stated, gpu_rate = slow[0].device.bandwidth, fastest_below[slow[0].device]
        text = (
            f"bridges ({listed((node.busid for node in slow), 2)}) claim {format_bandwidth(stated)} above "
            f"GPUs with {format_bandwidth(gpu_rate)}: took them to be virtual and as fast as their GPUs, "
            "though NCCL plans with the figures in the file"
        )
        guess(source, text, "bridges=stated")
    if assume.bridges != "stated":
        for node in slow:
            node.device.bandwidth = fastest_below[node.device]


def find_ports(source: str, nodes: list[PciNode], gpus: list[PciNode], assume: Assumptions) -> list[NicPort]:
    """Every physical network port once, in NCCL's order of devices."""
    ports: dict[str, tuple[int, NicPort]] = {}
    for node in nodes:
        nets = [net for nic in node.element.all("nic") for net in nic.all("net")]
        is_card = (
            node.element.tag == "pci" and node.base_class != _BRIDGE and not any(node.element.all("pci"))
        )
        is_nic = (
            node.base_class == _NETWORK or any(node.element.all("nic")) or node.is_named(assume.nics or [])
        )
        if is_card and is_nic and not nets and node not in gpus:
            nets = [Element(node.element.place, "net", {})]
        for net in nets:
            name = net.text("name") or f"nic{len(ports)}"
            if not re.fullmatch(r"[\w.:+@-]{1,100}", name):
                raise net.error(f"{name[:40]!r} is not the name of a network device; correct it")
            if name in ports or (not is_card and _VIRTUAL_INTERFACE.match(name)):
                continue
            # Ports listed under a CPU or a host bridge are separate cards whose slots are hidden.
            speed = _net_speed(source, net, assume)
            hidden_slot = max(node.device.bandwidth, (assume.nic or speed) / KINDS["pcie"].efficiency)
            card = node.device if is_card and node not in gpus else PciDevice("", _host(node), hidden_slot)
            card.name = card.name or name
            cable = f"{guid}/{net.text('port')}" if (guid := net.number("guid")) else ""
            alias = next((name for name in assume.nics or [] if node.is_named([name])), "")
            has_gdr = net.text("gdr") != "0" and any(
                not gpu.gpu or gpu.gpu.text("gdr") != "0" for gpu in gpus
            )
            ports[name] = net.number("dev") or 0, NicPort(name, card, speed, alias, cable, has_gdr=has_gdr)
            if len(ports) > MOST_DEVICES:
                raise InputError(
                    f"{source}: it has more than {MOST_DEVICES} NICs; give the file of one machine"
                )
    return [port for _, port in sorted(ports.values(), key=lambda entry: entry[0])]


def _net_speed(source: str, net: Element, assume: Assumptions) -> float:
    """In bytes per second, or 0 if unknown. A bad figure is no reason to refuse the machine."""
    text = net.text("speed")
    if re.fullmatch(r"-?[0-9]{0,7}", text) and text != "-":
        return max(int(text or 0), 0) * 1e6 / 8
    in_kilobits = int(text) * 1e3 / 8 if re.fullmatch(r"[0-9]{8,10}", text) else 0.0
    if not assume.nic and assume.nics != ["none"]:
        taken = f"kb/s, so {in_kilobits * 8e-9:g} Gb/s" if in_kilobits else "unknown"
        guess(source, f'a NIC\'s speed="{text[:20]}" cannot be in Mb/s; took it as {taken}', "nic=SPEED")
    return in_kilobits


def _host(node: PciNode) -> PciDevice:
    """Where a card goes that the file lists inside something else."""
    return node.device if any(node.element.all("pci")) else node.device.parent or node.device
