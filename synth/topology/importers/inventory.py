"""What an importer found out about a machine, and the flat topology that follows from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from synth.errors import InputError
from synth.topology.defaults import STEP_OVERHEAD
from synth.topology.flat import FlatTopology, flat_link, usual_uplink
from synth.topology.graph import Link, Topology
from synth.topology.importers.assumptions import Assumptions, guess, listed
from synth.topology.importers.host import Device, cpus_above, nearest_gpus, tree_links
from synth.topology.importers.nics import Port, compute_ports
from synth.topology.routes import NEARLY_WIDEST, routes
from synth.units import exact_time, format_bandwidth


@dataclass(frozen=True)
class Inventory:
    source: str
    description: str
    gpus: Sequence[Device]  # in rank order
    nvlinks: Sequence[Link]
    ports: Sequence[Port]
    likely_socket_bandwidth: float

    def flat(self, assume: Assumptions) -> FlatTopology:
        ports = compute_ports(self.source, self.ports, self.gpus, assume)
        cards = list(dict.fromkeys(port.card for port in ports))
        gpus = [gpu.name for gpu in self.gpus]
        if assume.pcie == "none":
            links = list(self.nvlinks)
            entries = {card: nearest_gpus(card, self.gpus) for card in cards}
        else:
            self._check_names(cards)
            host = tree_links(self.gpus, cards, assume.socket or self._guess_socket_bandwidth(cards))
            links = [*self.nvlinks, *self._yielding_to_nvlink(host)]
            entries = {card: [card] for card in cards}
        cables: dict[object, list[Port]] = {}
        for port in ports:
            cables.setdefault(port.cable or port, []).append(port)
        uplinks = [
            usual_uplink(
                list(dict.fromkeys(entry.name for port in views for entry in entries[port.card])),
                max(port.speed for port in views),
            )
            for views in cables.values()
        ]
        return FlatTopology.model_validate(
            {
                "description": self.description,
                "gpus": gpus,
                "switches": _switches(links, gpus),
                "step_overhead": exact_time(STEP_OVERHEAD),
                "links": [flat_link(link) for link in links],
                "uplinks": uplinks,
            }
        )

    def _check_names(self, cards: Sequence[Device]) -> None:
        taken = {device.name for device in (*self.gpus, *cpus_above([*self.gpus, *cards]))}
        for card in cards:
            if card.name in taken or card.name.startswith(("pcie", "nvswitch", "interconnect")):
                raise InputError(
                    f"{self.source}: a NIC is named {card.name!r}, like another device; rename it"
                )
            taken.add(card.name)

    def _guess_socket_bandwidth(self, cards: Sequence[Device]) -> float:
        if len(cpus_above([*self.gpus, *cards])) > 1:
            text = f"took {format_bandwidth(self.likely_socket_bandwidth)} between CPUs"
            guess(self.source, text, "socket=BANDWIDTH (as in socket=20GB/s)")
        return self.likely_socket_bandwidth

    def _yielding_to_nvlink(self, host: list[Link]) -> list[Link]:
        """GPUs with an NVLink between them use it, but a route would take PCIe where that is wider."""
        gpus = [gpu.name for gpu in self.gpus]
        if not self.nvlinks:
            return host
        src, dst = zip(*((a, b) for a in range(len(gpus)) for b in range(len(gpus))), strict=True)
        by_nvlink, by_pcie = (
            routes(Topology.from_links("", gpus, _switches(links, gpus), links), src, dst).width
            for links in (self.nvlinks, host)
        )
        caps: dict[str, float] = {}
        for rank, nvlink, pcie in zip(src, by_nvlink, by_pcie, strict=True):
            if 0 < nvlink < NEARLY_WIDEST * pcie:
                caps[gpus[rank]] = min(float(nvlink), caps.get(gpus[rank], nvlink))
        if caps:
            text = (
                f"slowed the PCIe links of {listed(caps)} to their NVLinks' rate, so that routes take NVLink"
            )
            guess(self.source, text, "nvlink=none")
        return [link._replace(bandwidth=caps.get(link.tail, link.bandwidth)) for link in host]


def _switches(links: Sequence[Link], gpus: Sequence[str]) -> list[str]:
    ends = dict.fromkeys(end for link in links for end in (link.tail, link.head))
    return [end for end in ends if end not in gpus]
