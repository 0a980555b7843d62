"""A machine from the topology XML of NCCL or RCCL: a full dump, or a cloud vendor's PCI skeleton.

The PCIe tree is read first: its CPUs, its bridges, and which of the leaves are GPUs and NICs. The NVLinks
follow, from the file where it lists them and else from the GPU's model.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from synth.arrays import bucketed
from synth.errors import InputError
from synth.topology.flat import FlatTopology
from synth.topology.importers import nvlink
from synth.topology.importers.assumptions import Assumptions, NvlinkLayout, guess
from synth.topology.importers.clues import named_model, nic_states
from synth.topology.importers.foreign import foreign_format
from synth.topology.importers.hardware import (
    BY_ARCHITECTURE,
    DEVICES,
    GENERATION_BY_GT_PER_S,
    MODULES,
    PcieLink,
)
from synth.topology.importers.inventory import Inventory, NicPort, PciDevice, cpus_above, nvlink_domain
from synth.topology.importers.paste import MOST_DEVICES
from synth.topology.importers.xml_tree import NCCL_ROOT, Element, parse_xml
from synth.topology.kinds import KINDS, MODELS, GpuModel
from synth.units import format_bandwidth
from synth.words import listed

FORMAT, DESCRIBES = "NCCL's XML", "machine"

_IS_XML = re.compile(
    r"\s*<(?!details|pre|code|p>|div|summary|!--|br|html|body|table)[?!a-zA-Z]"
)  # and no web page
_NVIDIA, _AMD = 0x10DE, 0x1002
_NETWORK, _DISPLAY, _BRIDGE, _ACCELERATOR = 0x02, 0x03, 0x06, 0x12
_VIRTUAL_INTERFACE = re.compile(r"lo$|br-|(docker|cali|tunl|veth|virbr|flannel|cni|cilium|lxc|vxlan|kube)")
_IMPLAUSIBLY_SLOW = 1 / 8  # of the GPU below; real bridges of a half and a quarter exist

_CPU_CLASS, _COMPUTE_GPU_CLASS = 0x068001, 0x030200
_SKYLAKE, _SAPPHIRE_RAPIDS, _EMERALD_RAPIDS = 0x55, 0x8F, 0xCF
_LAYOUTS = "nvlink=LAYOUT (switched, direct, pairs, cube-mesh or none)"
_IN_WORDS = {
    "switched": "an NVSwitch",
    "direct": "direct links between all GPUs",
    "pairs": "bridges between neighbouring GPUs",
    "cube-mesh": "the cube-mesh of a DGX-1, whose GPU order may differ from yours",
    "none": "PCIe alone",
}


def recognises(text: str) -> bool:
    """Unknown XML counts too, so that `read` can say what it holds instead."""
    return bool(NCCL_ROOT.search(text) or (_IS_XML.match(text) and not foreign_format(text)))


class Known(NamedTuple):
    """What the text around the elements tells."""

    model: GpuModel | None = None
    is_named: bool = False
    socket_bandwidth: float = 0.0  # NCCL's figure
    nic_kinds: Mapping[str, str] = {}
    has_all_links: bool = False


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
    nodes = _read_nodes(system)
    gpus, cpu = _find_gpus(source, nodes, assume), nodes[0].element
    if not known.model:
        is_named = all(gpu.element.number("device") in DEVICES for gpu in gpus)
        known = known._replace(model=_stated_model(source, gpus, assume), is_named=is_named)
    slot = assume.pcie_link or PcieLink(_generation(gpus, cpu))
    wiring, model = _wiring(source, gpus, slot, assume, known)
    rate = nvlink.link_rate(source, wiring, model, assume)
    usual = PcieLink(model.pcie_generation) if model and not assume.pcie_link else slot
    _set_link_rates(source, nodes, gpus, usual, assume)
    ports = _find_ports(source, nodes, gpus, assume)
    ports = [replace(port, kind=known.nic_kinds.get(port.name, "")) for port in ports]
    for gpu in gpus:
        _attach_coherently(gpu, rate or (model.link_bandwidth if model else 0))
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


@dataclass(eq=False)
class _PciNode:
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


def _read_nodes(system: Element) -> list[_PciNode]:
    cpus = list(system.all("cpu"))
    for stray in system.all("pci", "gpu"):
        raise stray.error("it is outside any CPU; put it inside a <cpu>")
    devices: dict[str, PciDevice] = {}
    nodes: list[_PciNode] = []
    for index, cpu in enumerate(cpus):
        numa = cpu.number("numaid")
        name = f"cpu{index if numa is None or numa < 0 else numa}"
        nodes += _subtree(_PciNode(cpu, devices.setdefault(name, PciDevice(name))))
    return nodes


def _subtree(node: _PciNode) -> Iterator[_PciNode]:
    yield node
    for child in node.element.all("pci"):
        yield from _subtree(_PciNode(child, PciDevice(parent=node.device)))


def _find_gpus(source: str, nodes: list[_PciNode], assume: Assumptions) -> list[_PciNode]:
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


def _has_gpu_class(node: _PciNode) -> bool:
    """A management controller's display has the class of a GPU, but not the vendor."""
    vendors = (_NVIDIA, _AMD, None, 0, 0xFFFF)
    return node.base_class in (_DISPLAY, _ACCELERATOR) and node.element.number("vendor") in vendors


def _numbering(gpus: list[_PciNode], attribute: str) -> list[int] | None:
    numbers = [number for node in gpus if node.gpu and (number := node.gpu.number(attribute)) is not None]
    return numbers if len(set(numbers)) == len(gpus) and min(numbers) >= 0 else None


def _set_link_rates(
    source: str, nodes: list[_PciNode], gpus: list[_PciNode], usual: PcieLink, assume: Assumptions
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


def _find_ports(
    source: str, nodes: list[_PciNode], gpus: list[_PciNode], assume: Assumptions
) -> list[NicPort]:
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


def _host(node: _PciNode) -> PciDevice:
    """Where a card goes that the file lists inside something else."""
    return node.device if any(node.element.all("pci")) else node.device.parent or node.device


def _stated_model(source: str, gpus: list[_PciNode], assume: Assumptions) -> GpuModel | None:
    def model_of(node: _PciNode) -> GpuModel | None:
        if model := DEVICES.get(node.element.number("device") or 0):
            return model
        if node.gpu and (target := node.gpu.text("gcn")):  # RCCL's sm counts compute units
            return BY_ARCHITECTURE.get(target.removeprefix("gfx").partition(":")[0])
        return BY_ARCHITECTURE.get(node.gpu.number("sm") or 0) if node.gpu else None

    linked = [node for node in gpus if _link_elements(node)]
    models = {model for node in linked or gpus if (model := model_of(node))}
    if linked and len({model.link_bandwidth for model in models}) > 1 and not assume.nvlink_rate:
        raise InputError(
            f"{source}: it has NVLinks on unlike GPUs ({listed(sorted(model.name for model in models))}); "
            "choose one rate with --assume gpu=MODEL, or write the machine in the flat form"
        )
    return max(models, key=lambda model: (model.links, model.name), default=None)


def _link_elements(node: _PciNode) -> list[Element]:
    return list(node.gpu.all("nvlink", "xgmi")) if node.gpu else []


def _has_xgmi(gpus: list[_PciNode]) -> bool:
    return any(link.tag == "xgmi" for gpu in gpus for link in _link_elements(gpu))


def _count(link: Element) -> int:
    if (count := link.number("count")) is None or not 0 <= count <= 1000:
        raise link.error('it needs the number of links, as in count="2"')
    return count


def _wiring(
    source: str, gpus: list[_PciNode], slot: PcieLink, assume: Assumptions, known: Known
) -> tuple[nvlink.LinkCounts, GpuModel | None]:
    layout, model, names = assume.nvlink, known.model, [gpu.device.name for gpu in gpus]
    if layout == "none":
        return nvlink.LinkCounts(), model
    wiring = nvlink.LinkCounts()
    with suppress(InputError) if layout else nullcontext():
        wiring = _stated_wiring(source, gpus, model, layout)
    if wiring.most_links() and layout not in ("pairs", "cube-mesh"):
        if not _has_xgmi(gpus):
            # A dump has only the job's GPUs, so direct links to others are missing from it.
            on_switches = nvlink.LinkCounts(switches=wiring.switches)
            nvlink.tell_of_links_down(source, names, on_switches, model if known.is_named else None)
            model = model or _guessed(source, nvlink.likely_model(wiring))
        return wiring, model
    if known.has_all_links and not layout:
        return wiring, model
    likely = model or MODELS[{3: "V100", 4: "A100"}.get(max(3, slot.generation), "H100")]
    layout = layout or _guess_layout(source, gpus, likely)
    if layout == "none":
        return nvlink.LinkCounts(), model
    if not known.is_named:
        _guessed(source, likely)
    return nvlink.from_layout(source, layout, names, likely), likely


def _guessed(source: str, model: GpuModel) -> GpuModel:
    text = (
        f"took the GPUs as {model.name}, with {model.links} links of {format_bandwidth(model.link_bandwidth)}"
    )
    guess(source, text, "gpu=MODEL (as in gpu=H800)")
    return model


def _stated_wiring(
    source: str, gpus: list[_PciNode], model: GpuModel | None, layout: NvlinkLayout | None
) -> nvlink.LinkCounts:
    names = {gpu.busid: gpu.device.name for gpu in gpus}
    towards: Counter[tuple[str, str]] = Counter()
    switched: Counter[str] = Counter()
    hidden = False
    for gpu in gpus:
        for link in _link_elements(gpu):
            target, kind = link.text("target").lower(), link.number("tclass")
            to_gpu = link.tag == "xgmi" or (target in names if kind is None else kind >> 16 == 3)
            if to_gpu and target in names and target != gpu.busid:
                towards[gpu.device.name, names[target]] += _count(link)
            elif not to_gpu and kind != _CPU_CLASS:
                switched[gpu.device.name] += _count(link)
                hidden |= target.startswith("fffffff")
    counts = {}
    for (a, b), count in (+towards).items():
        if towards.get((b, a), count) != count:
            raise InputError(
                f"{source}: {a} has {count} links to {b}, which has {towards[b, a]} back; correct the counts"
            )
        counts[min(a, b), max(a, b)] = count
    if _has_xgmi(gpus):  # each names its peer, and there are no switches
        return nvlink.LinkCounts(counts)
    wiring = nvlink.from_pair_counts(source, counts, model, layout)
    if wiring.switches and not layout:
        guess(source, "its links between GPUs are more than a GPU has, so took them as an NVSwitch", _LAYOUTS)
    if not (switched := +switched) or layout == "direct":
        return wiring
    if hidden and not layout:
        guess(
            source, "the far end of its NVLinks is hidden; took it to be an NVSwitch, as NCCL does", _LAYOUTS
        )
    most = model.links if model and model.links else nvlink.MOST_LINKS_PER_GPU
    if (claimed := max(switched.values())) > most:
        text = f"a GPU lists {claimed} NVLinks to switches; took {most}, the most that it can have"
        guess(source, text, "gpu=MODEL")
    wiring.switches.append({gpu: min(count, most) for gpu, count in switched.items()})
    return wiring


def _guess_layout(source: str, gpus: list[_PciNode], model: GpuModel) -> NvlinkLayout:
    """For a file without usable links. NCCL would ask the driver for them."""
    first, links = gpus[0], _link_elements(gpus[0])
    device = first.element.number("device")
    to_itself = any(link.text("target").lower() == first.busid for link in links)
    # Only dumps from before the A100 lack device IDs; newer files without them are written by hand.
    was_probed = first.gpu and (device not in MODULES if device else (first.gpu.number("sm") or 80) < 80)
    if len(gpus) == 1 or (not to_itself and (was_probed or any(map(_link_elements, gpus)))):
        return "none"
    could_be_module = model in MODULES.values() and first.element.number("class") == _COMPUTE_GPU_CLASS
    layout: NvlinkLayout = "none"
    if device in MODULES or (device in (None, 0, 0xFFFF) and could_be_module and len(gpus) in (8, 16)):
        layout = nvlink.usual_layout(model, len(gpus))
    elif to_itself and len(gpus) % 2 == 0:
        layout = "pairs"
    problem = "each NVLink names its own GPU as its target" if to_itself else "it lists no NVLinks"
    guess(source, f"{problem}; took {_IN_WORDS[layout]}", _LAYOUTS)
    return layout


def _generation(gpus: list[_PciNode], cpu: Element) -> int:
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


def _attach_coherently(gpu: _PciNode, link_rate: float) -> None:
    """On POWER and Grace, NVLink or C2C takes the place of PCIe between a GPU and its CPU."""
    bandwidth = link_rate * sum(_count(k) for k in _link_elements(gpu) if k.number("tclass") == _CPU_CLASS)
    for c2c in gpu.gpu.all("c2c") if gpu.gpu else ():
        bandwidth += _count(c2c) * min(c2c.number("bw") or 0, 10**7) * 1e6
    if bandwidth > gpu.device.bandwidth:
        gpu.device.parent, gpu.device.bandwidth = cpus_above([gpu.device])[0], bandwidth
