"""The PCIe side of a machine: a tree under each CPU, with GPUs and NICs as its leaves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from synth.topology.defaults import PCIE_HOP_LATENCY
from synth.topology.graph import Link

MOST_DEVICES = 256  # GPUs, and NIC ports, in one machine
_INTERCONNECT = "interconnect"


@dataclass(eq=False)
class Device:
    """A CPU if it has no parent. A PCIe switch has no name until it is known to matter."""

    name: str = ""
    parent: Device | None = None
    bandwidth: float = 0.0  # of the link to the parent

    def ancestors(self) -> Iterator[Device]:
        """From the parent up to the CPU."""
        device = self
        while device.parent:
            yield (device := device.parent)


def tree_links(gpus: Sequence[Device], cards: Sequence[Device], socket_bandwidth: float) -> list[Link]:
    """The links that join GPUs and NICs. A switch with one branch in use is only a stretch of its link."""
    leaves = dict.fromkeys([*gpus, *cards])
    used = dict.fromkeys(device for leaf in leaves for device in (leaf, *leaf.ancestors()))
    branches = Counter(device.parent for device in used)
    switches = [device for device in used if device.parent and branches[device] > 1]
    names = {device: device.name for device in used if device in leaves or not device.parent}
    names |= {switch: f"pcie{index}" for index, switch in enumerate(switches)}
    links = []
    for device, name in names.items():
        bandwidth = device.bandwidth
        for above in device.ancestors():
            if above in names:
                # An uplink's latency covers the NIC's slot.
                links.append(Link(name, names[above], bandwidth, 0 if device in cards else PCIE_HOP_LATENCY))
                break
            bandwidth = min(bandwidth, above.bandwidth)
    cpus = [cpu.name for cpu in cpus_above(list(leaves))]
    if len(cpus) > 2:  # a link for each pair would multiply what a CPU can send
        return links + [Link(cpu, _INTERCONNECT, socket_bandwidth, PCIE_HOP_LATENCY / 2) for cpu in cpus]
    return links + [Link(cpus[0], cpu, socket_bandwidth, PCIE_HOP_LATENCY) for cpu in cpus[1:]]


def cpus_above(devices: Sequence[Device]) -> list[Device]:
    return list(dict.fromkeys(above for one in devices for above in one.ancestors() if not above.parent))


def nearest_gpus(card: Device, gpus: Sequence[Device]) -> list[Device]:
    for above in card.ancestors():
        if below := [gpu for gpu in gpus if above in gpu.ancestors()]:
            return below
    return list(gpus)
