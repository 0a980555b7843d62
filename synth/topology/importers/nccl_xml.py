"""A machine from the topology XML of NCCL or RCCL: a full dump, or a cloud vendor's PCI skeleton.

`xml_pci` reads its PCIe tree, and `xml_links` the links between its GPUs.
"""

from __future__ import annotations

import re
from dataclasses import replace

from synth.arrays import bucketed
from synth.errors import InputError
from synth.topology.flat import FlatTopology
from synth.topology.importers import nvlink
from synth.topology.importers.assumptions import Assumptions
from synth.topology.importers.clues import named_model, nic_states
from synth.topology.importers.foreign import foreign_format
from synth.topology.importers.hardware import (
    DEVICES,
    PcieLink,
)
from synth.topology.importers.inventory import Inventory, nvlink_domain
from synth.topology.importers.xml_links import Known, attach_coherently, stated_model, wiring_of
from synth.topology.importers.xml_pci import PciNode, find_gpus, find_ports, read_nodes, set_link_rates
from synth.topology.importers.xml_tree import NCCL_ROOT, Element, parse_xml

FORMAT, DESCRIBES = "NCCL's XML", "machine"

_IS_XML = re.compile(
    r"\s*<(?!details|pre|code|p>|div|summary|!--|br|html|body|table)[?!a-zA-Z]"
)  # and no web page
_SKYLAKE, _SAPPHIRE_RAPIDS, _EMERALD_RAPIDS = 0x55, 0x8F, 0xCF


def recognises(text: str) -> bool:
    """Unknown XML counts too, so that `read` can say what it holds instead."""
    return bool(NCCL_ROOT.search(text) or (_IS_XML.match(text) and not foreign_format(text)))


def read(source: str, text: str, assume: Assumptions) -> FlatTopology:
    system = _system(source, parse_xml(source, _xml_only(text)))
    has_links = "<nvlink" in text or "<xgmi" in text
    named = assume.gpu_model or named_model(source, text, lambda one: one.links >= has_links, in_prose=False)
    kinds = {name: state.kind for name, state in nic_states(text).items()}
    known = Known(named, bool(named), nic_kinds=kinds)
    description = "A machine imported from NCCL's topology XML"
    hosts = bucketed(system.all("cpu"), lambda cpu: cpu.text("host_hash"))
    if len(hosts.keys() - {""}) < 2:
        return machine_from(source, description, system, assume, known)
    known = known._replace(has_all_links=True)
    parts = (replace(system, children=cpus) for cpus in hosts.values())
    return nvlink_domain(
        source, [machine_from(source, description, one, assume, known) for one in parts], assume
    )


def machine_from(
    source: str, description: str, system: Element, assume: Assumptions, known: Known
) -> FlatTopology:
    nodes = read_nodes(system)
    gpus, cpu = find_gpus(source, nodes, assume), nodes[0].element
    if not known.model:
        is_named = all(gpu.element.number("device") in DEVICES for gpu in gpus)
        known = known._replace(model=stated_model(source, gpus, assume), is_named=is_named)
    slot = assume.pcie_link or PcieLink(_generation(gpus, cpu))
    wiring, model = wiring_of(source, gpus, slot, assume, known)
    rate = nvlink.link_rate(source, wiring, model, assume)
    usual = PcieLink(model.pcie_generation) if model and not assume.pcie_link else slot
    set_link_rates(source, nodes, gpus, usual, assume)
    ports = find_ports(source, nodes, gpus, assume)
    ports = [replace(port, kind=known.nic_kinds.get(port.name, "")) for port in ports]
    for gpu in gpus:
        attach_coherently(gpu, rate or (model.link_bandwidth if model else 0))
    devices, socket = [gpu.device for gpu in gpus], known.socket_bandwidth or _socket_bandwidth(cpu, usual)
    inventory = Inventory(source, description, devices, wiring.links(rate, model), ports, socket, model)
    return inventory.flat(assume, known.is_named)


def _xml_only(text: str) -> str:
    """Other tools around the XML may print a `<` too, as in `<inactive>`. Lines keep their numbers."""
    start, end = NCCL_ROOT.search(text), text.rfind("</system>")
    if (
        not start
        or end < start.start()
        or re.search("<[?!]", text[: start.start()])
        or NCCL_ROOT.search(text, end)
    ):
        return text
    return "\n" * text.count("\n", 0, start.start()) + text[start.start() : end] + "</system>"


def _system(source: str, roots: list[Element]) -> Element:
    systems = [root for root in roots if root.tag == "system"]
    if not systems:
        found = f"<{roots[0].tag[:40]}>" if roots else "no element"
        raise InputError(
            f"{source}: this XML holds {found}, not NCCL's <system>; give the file that "
            "NCCL_TOPO_DUMP_FILE makes, or the output of `nvidia-smi topo -m`"
        )
    if systems[1:]:
        raise systems[1].error("a second topology starts here; keep one in a file")
    return systems[0]


def _generation(gpus: list[PciNode], cpu: Element) -> int:
    """The PCIe generation of the machine. Skeletons overstate it, which an old CPU gives away."""
    if 0 < _intel_model(cpu) <= _SKYLAKE:
        return 3
    return max((link.generation for gpu in gpus if (link := gpu.stated_link)), default=4)


def _intel_model(cpu: Element) -> int:
    return (cpu.number("modelid") or 0) if cpu.text("vendor") == "GenuineIntel" else 0


def _socket_bandwidth(cpu: Element, slot: PcieLink) -> float:
    """NCCL's figure for this CPU."""
    if model := _intel_model(cpu):
        steps = (_EMERALD_RAPIDS, 40e9), (_SAPPHIRE_RAPIDS, 22e9), (_SKYLAKE, 10e9), (0, 6e9)
        return next((bandwidth for first, bandwidth in steps if model >= first), 6e9)
    if cpu.text("vendor") == "AuthenticAMD":
        return 16e9
    return {"ppc64": 32e9, "arm64": 6e9}.get(cpu.text("arch"), slot.usual_socket_bandwidth)
